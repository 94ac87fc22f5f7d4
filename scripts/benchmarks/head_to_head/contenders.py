"""How each launcher is started, with the same limit, and how its accusations are read."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[3]
JOB = ROOT / "scripts" / "jobs" / "faulty.py"
LIMIT, GRACE, RESTARTS = 8, 2, 3
BUSY_LIMIT = 6 * LIMIT

NVRX_VERSION = "0.6.0"
NVRX = ROOT / ".tools" / f"nvidia-resiliency-ext-{NVRX_VERSION}"


class Accusation(NamedTuple):
    time: float
    ranks: list[int]
    cause: str | None = None


Console = list[tuple[float, str]]  # each line, with when it was seen


class Contender(NamedTuple):
    command: Callable[[int], list[str]]  # for so many ranks, up to the job's path
    job_options: list[str]
    accusations: Callable[[Path, Console], list[Accusation]]
    environment: dict[str, str]


def install_ft_launcher():
    """Outside .venv. Its wheels ask for glibc 2.39, for the sake of a CUDA module that the launcher does not load."""
    if (NVRX / "installed").exists():
        return
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", str(NVRX)]
    platform = ["--only-binary", ":all:", "--platform", f"manylinux_2_39_{os.uname().machine}"]
    subprocess.run([*pip, "--no-deps", *platform, f"nvidia-resiliency-ext=={NVRX_VERSION}"], check=True)
    subprocess.run([*pip, "defusedxml", "grpcio", "protobuf", "httpx"], check=True)
    (NVRX / "installed").touch()


def _placement(ranks):
    address = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    return ["--nnodes", "1", "--nproc-per-node", str(ranks), *address]


def _torchrun(ranks, *options):
    return [sys.executable, "-m", "torch.distributed.run", *_placement(ranks), *options]


def _supervise(ranks, *options):
    return [sys.executable, "-m", "supervise", "--run-dir", "run", *options, "--", *_torchrun(ranks)]


def _ft_launcher(ranks, *options):
    launcher = [sys.executable, "-m", "nvidia_resiliency_ext.fault_tolerance.launcher", *_placement(ranks)]
    # It looks every 5 s by default; supervise looks every second. There is no GPU memory to wait for.
    tuning = ["--ft-workload-check-interval", "1", "--ft-gpu-memory-reclaim-timeout", "0"]
    return [*launcher, "--max-restarts", str(RESTARTS), "--workers-stop-timeout", str(GRACE), *tuning, *options]


def _verdicts(folder, _console):
    """The early dumps, and the first incident."""
    found = []
    for time, path in sorted((path.stat().st_mtime, path) for path in folder.glob("run/*/verdict.json")):
        verdict = json.loads(path.read_text())
        found.append(Accusation(time, verdict["culprit_ranks"], verdict["cause"]))
        if path.parent.name.startswith("incident"):
            break
    return found


_FAILURE = re.compile(r"failed \(exitcode: -?\d+\) local_rank: (\d+)|workload:\S*\((\d+)\).*Did not get")


def _first_failure(_folder, console):
    """The rank that the launcher's first report of a failure names."""
    found = (
        Accusation(time, [int(match[1] or match[2])]) for time, line in console if (match := _FAILURE.search(line))
    )
    return list(found)[:1]


_SUPERVISE_OPTIONS = [
    *("--timeout", f"{LIMIT}s", "--startup-timeout", f"{LIMIT}s"),
    *("--grace", f"{GRACE}s", "--max-restarts", str(RESTARTS), "--checkpoint-dir", "checkpoints"),
]
_USUAL_OPTIONS = [*_SUPERVISE_OPTIONS, "--busy-timeout", f"{BUSY_LIMIT}s"]
# What heartbeats mean: a step within the limit, busy or not.
_STRICT_OPTIONS = [*_SUPERVISE_OPTIONS, "--busy-timeout", f"{LIMIT}s", "--progress-regex", r"^step (\d+)"]
_HEARTBEAT_OPTIONS = ["--ft-initial-rank-heartbeat-timeout", str(LIMIT), "--ft-rank-heartbeat-timeout", str(LIMIT)]

CONTENDERS = {
    "supervise": Contender(lambda ranks: _supervise(ranks, *_USUAL_OPTIONS), [], _verdicts, {}),
    "strict": Contender(lambda ranks: _supervise(ranks, *_STRICT_OPTIONS), [], _verdicts, {}),
    "torchrun": Contender(
        lambda ranks: _torchrun(ranks, "--max-restarts", str(RESTARTS)),
        ["--collective-timeout"],
        _first_failure,
        # With its store shared, restarted gloo ranks read the addresses of the dead ones, and fail again.
        {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(GRACE), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
    ),
    "ft_launcher": Contender(_ft_launcher, ["--collective-timeout"], _first_failure, {"PYTHONPATH": str(NVRX)}),
    "heartbeats": Contender(
        lambda ranks: _ft_launcher(ranks, *_HEARTBEAT_OPTIONS),
        ["--heartbeats"],
        _first_failure,
        {"PYTHONPATH": str(NVRX)},
    ),
}
SUPERVISE_AT_DEFAULTS = Contender(_supervise, [], _verdicts, {})
