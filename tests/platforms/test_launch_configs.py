"""The examples say what the product does."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import yaml

from supervise.config import load_options
from supervise.platforms.detect import detect
from tests.platforms.kubelet import by_kind, container_environment, print_manifests

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "launch_configs"


def start(words, environ):
    """What a supervisor makes of `python -m supervise --name value ... -- command`."""
    assert words[:3] == ["python", "-m", "supervise"]
    at = words.index("--")
    flags = {name[2:].replace("-", "_"): text for name, text in zip(words[3:at:2], words[4:at:2], strict=True)}
    options = load_options(flags, environ)
    assert all(getattr(options, name) for name in flags)
    return detect(options, words[at + 1 :], environ)


def test_the_job_is_what_its_comment_prints():
    text = (EXAMPLES / "kubernetes-job.yaml").read_text()
    command = re.search(r"supervise kube(.*\\\n.*)", text)[1].replace("\\\n#", "")
    printed = by_kind(print_manifests(*shlex.split(command)))
    secret = printed.pop("Secret")["stringData"]
    assert by_kind(text) == printed

    (container,) = printed["Job"]["spec"]["template"]["spec"]["containers"]
    environ = container_environment(container, secret, 1) | {"JOB_COMPLETION_INDEX": "1"}
    platform = start(container["command"] + container["args"], environ)
    assert (platform.topology.node_rank, platform.topology.coordinator) == (1, ("train-0.train", 29600))
    assert platform.environment["PET_MASTER_ADDR"] == "train-0.train"


def test_a_kubeflow_worker_finds_its_master():
    replicas = yaml.safe_load((EXAMPLES / "kubeflow-pytorchjob.yaml").read_text())["spec"]["pytorchReplicaSpecs"]
    pod = replicas["Worker"]["template"]["spec"]
    (container,) = pod["containers"]
    environ = container_environment(container, {"SUPERVISE_SECRET": "s"}, 1)
    environ |= {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "train-master-0", "WORLD_SIZE": "16"}
    platform = start(container["command"] + container["args"], environ)
    assert (platform.topology.nnodes, platform.topology.node_rank) == (2, 1)
    assert platform.topology.coordinator[0] == "train-master-0"
    assert platform.stop_budget == pod["terminationGracePeriodSeconds"]


def test_the_dockerfile_copies_the_package_and_starts_it():
    lines = [
        line.split(maxsplit=1) for line in (EXAMPLES / "Dockerfile").read_text().splitlines() if line[:1].isupper()
    ]
    sources = [source for name, rest in lines if name == "COPY" for source in rest.split()[:-1]]
    assert sources and all((ROOT / source).exists() for source in sources)
    words = json.loads(dict(lines)["ENTRYPOINT"]) + json.loads(dict(lines)["CMD"])
    assert start(words, {}).command[0] == "torchrun"


def test_the_batch_script_starts_a_supervisor_on_each_node(tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\nshift 2; printf "%s\\n" "$SUPERVISE_SECRET" "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    output = subprocess.check_output(["bash", EXAMPLES / "train.sbatch"], env={"PATH": f"{tmp_path}:/usr/bin:/bin"})
    secret, *words = output.decode().splitlines()
    environ = {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_PROCID": "1"}
    platform = start(words, environ | {"SLURM_STEP_NODELIST": "n[1-2]", "SUPERVISE_SECRET": secret})
    assert platform.command[:7] == ("torchrun", "--nnodes", "2", "--node-rank", "1", "--master-addr", "n1")
