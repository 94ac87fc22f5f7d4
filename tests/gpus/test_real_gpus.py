"""What only a real GPU can show. scripts/test-gpu runs these; they need GPUs that nobody else is using."""

import json
import subprocess
import sys

import pytest

from tests.harness import SUPERVISE, python, torchrun

pytestmark = pytest.mark.gpu

LIMITS = ("--timeout", "10s", "--dump-after", "5s", "--busy-timeout", "20s")
LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def ranks():
    count = int(subprocess.check_output(python("import torch; print(torch.cuda.device_count())")))
    assert count, "torch sees no GPU"
    return min(count, 2)


def capture_of(run):
    """The incident's GPUs and processes, by rank."""
    (capture,) = run.read("incident-1/captures.json")["captures"]
    gpus = {rank: gpu for gpu in capture["gpus"]["gpus"] for rank in gpu.get("ranks", ())}
    return gpus, {
        each["process"]["rank"]: each for each in capture["processes"] if each["process"].get("role") == "rank"
    }


def test_the_doctor_reads_the_gpus_and_all_reduces_over_them(bench, ranks):
    doctor = bench.spawn([*SUPERVISE, "doctor", "--json", "--collectives", "--python", sys.executable], env=LOOPBACK)
    checks = {check["name"]: check for check in json.loads(doctor.expect(0).stdout)["checks"]}
    assert "with NCCL" in checks["all-reduce"]["detail"] and any(name.startswith("gpu ") for name in checks)


def test_gpus_that_go_idle_bring_a_dump_and_no_stop(bench, ranks):
    run = bench.start(torchrun("on_real_gpus.py", "idle", ranks=ranks), *LIMITS, env=LOOPBACK)
    run.wait_for("GPUs have been idle")
    (bench.folder / "finish").touch()
    assert run.expect(0).folders("incident") == []


def test_a_kernel_that_never_ends_is_stopped_and_its_memory_freed_for_the_restart(bench, ranks):
    run = bench.run(
        torchrun("on_real_gpus.py", "endless-kernel", ranks=ranks), *LIMITS, "--max-restarts", 1, env=LOOPBACK
    )
    gpus, _ = capture_of(run)
    assert [gpus[rank]["activity"] for rank in range(ranks)] == ["spinning"] * ranks, gpus
    assert len(run.read("run.json")["attempts"]) == 2 and "still held" not in run.stderr


def test_nccls_records_and_the_idle_gpu_name_the_rank_that_sleeps(bench, ranks):
    run = bench.run(torchrun("on_real_gpus.py", "nap", ranks=ranks), *LIMITS, env=LOOPBACK, exit_code=124)
    gpus, processes = capture_of(run)
    for rank in range(ranks):
        newest = processes[rank]["records"]["collectives"][-1]
        expected = ("nccl", True, "idle") if rank == ranks - 1 else ("nccl", False, "spinning")
        assert (newest["backend"], newest["finished"], gpus[rank]["activity"]) == expected
    if ranks > 1:
        assert (run.verdict()["cause"], run.verdict()["culprit_ranks"]) == ("rank-absent", [1])
