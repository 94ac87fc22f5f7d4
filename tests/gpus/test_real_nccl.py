"""Three NCCL ranks, on one GPU if there are fewer. scripts/test-gpu runs these."""

import re

import pytest

from tests.harness import Bench, torchrun

pytestmark = pytest.mark.gpu

LIMITS = ("--timeout", "8s", "--busy-timeout", "16s")
LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo"}


def job(fault, *options):
    return torchrun("on_nccl.py", "--fault", fault, *options, ranks=3)


def weights_of(run):
    return re.search(r"weights (\w+)", run.stdout)[1]


def told(verdict):
    return verdict["cause"], verdict["culprit_ranks"]


@pytest.fixture(scope="module")
def right_weights(tmp_path_factory):
    with Bench(tmp_path_factory.mktemp("bare")) as bench:
        return weights_of(bench.spawn(job("none"), env=LOOPBACK).expect(0))


@pytest.mark.parametrize(
    ("fault", "cause", "culprits"),
    [
        ("other_collective", "collective-mismatch", [1]),
        ("other_size", "collective-mismatch", [1]),
        ("other_group", "collective-mismatch", [1]),
        ("spin", "rank-absent", [1]),
        ("nap_in_backward", "rank-absent", [1]),
        ("stop_self", "rank-absent", [1]),
        ("early_exit", "rank-absent", [1]),
        ("loader", "data-stall", [1]),
        ("bad_value", "user-error", [1]),
        ("bad_index", "user-error", [1]),
        ("too_much_memory", "gpu-oom", [1]),
        ("endless_kernel", "unknown", []),  # its rank runs ahead, and looks like its peers
    ],
)
def test_a_fault_is_named_and_cleared(bench, fault, cause, culprits):
    run = bench.start(job(fault), *LIMITS, env=LOOPBACK)
    assert run.wait() != 0 and bench.survivors() == []
    assert told(run.verdict()) == (cause, culprits), run.stderr
    assert all(run.verdict(dump)["culprit_ranks"] in ([], culprits) for dump in run.folders("dump"))


def test_when_nccls_own_timeout_fires_first_the_absent_rank_is_still_named(bench):
    run = bench.run(job("nap", "--group-timeout", 15), "--timeout", "1h", env=LOOPBACK, exit_code=1)
    assert told(run.verdict()) == ("rank-absent", [1]), run.stderr


def test_healthy_gpu_work_a_graph_capture_and_a_compile_are_spared(bench, right_weights):
    run = bench.run(job("long_phases"), "--timeout", "6s", "--busy-timeout", "5m", env=LOOPBACK)
    assert run.folders("dump") and not run.folders("incident") and weights_of(run) == right_weights


def test_a_hung_job_resumes_to_the_same_weights(bench, right_weights):
    resume = ("--max-restarts", 1, "--checkpoint-dir", "out", "--resume-arg", "--resume {checkpoint}")
    run = bench.run(job("nap"), *LIMITS, *resume, env=LOOPBACK)
    assert told(run.verdict()) == ("rank-absent", [1]) and "resume from step-10.pt confirmed" in run.stderr
    assert weights_of(run) == right_weights
