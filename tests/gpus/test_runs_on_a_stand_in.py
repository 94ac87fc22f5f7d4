"""Whole runs, with the stand-in driver under the real supervise."""

import json
import os
import socket
import subprocess
import sys

import pytest

from tests.gpus.driver import IDLE, WORKING, StandInDriver, uuid
from tests.harness import JOBS, SUPERVISE, python, wait_until

JOB = [sys.executable, str(JOBS / "on_stand_in_gpus.py")]
PATIENT = ("--timeout", "5m", "--max-restarts", "1")
IMPATIENT_SUPERVISE = python(
    "from supervise.runtime import stop; stop.RELEASE_TIMEOUT = 4; from supervise.cli.main import main; main()"
)


@pytest.fixture
def driver(bench):
    driver = StandInDriver(bench.folder, 3)
    bench.environment |= driver.environment
    bench.environment.pop("CUDA_VISIBLE_DEVICES", None)
    return driver


def train(run, driver):
    """Until supervise has seen both ranks' GPUs go from idle to working."""

    def shown():
        subprocess.run([*SUPERVISE, "status", "--dump", run.run_dir], capture_output=True)
        dumps = sorted(run.run_dir.glob("dump-*/captures.json"), key=os.path.getmtime)
        gpus = json.loads(dumps[-1].read_text())["captures"][0].get("gpus", {}) if dumps else {}
        return {gpu["index"]: gpu.get("activity") for gpu in gpus.get("gpus", ())}

    run.wait_for("step 1")
    wait_until(lambda: shown().get(1) == "idle", "a baseline", lambda: run.console)
    driver.set(0, 1, **WORKING, mebibytes=20_004)
    wait_until(lambda: shown() == {0: "working", 1: "working"}, "working GPUs", lambda: f"{shown()}")


def test_a_hardware_fault_behind_a_crash_exits_75_and_names_the_node_and_gpu(bench, driver):
    run = bench.start(JOB, *PATIENT)
    train(run, driver)
    driver.set(1, xids="79")
    driver.set(0, 1, **IDLE, mebibytes=4)
    (bench.folder / "fail").touch()
    verdict = run.expect(75).verdict()
    assert (verdict["cause"], verdict["culprit_ranks"], verdict["culprit_gpus"]) == ("gpu-fault", [1], [uuid(1)])
    assert verdict["culprit_hosts"] == [socket.gethostname()] and "Xid 79" in run.stderr
    assert run.folders("attempt") == ["attempt-0"] and bench.survivors() == []


def test_an_applications_xid_and_a_strangers_broken_gpu_do_not_prevent_a_restart(bench, driver):
    driver.set(2, **WORKING, processes="4194000:30000", mebibytes=30_000)
    run = bench.start(JOB, *PATIENT)
    train(run, driver)
    driver.set(2, xids="79", mebibytes=60_000)
    driver.set(1, xids="31")
    driver.set(0, 1, **IDLE, mebibytes=4)
    (bench.folder / "fail").touch()
    assert run.expect(0).verdict()["cause"] != "gpu-fault" and len(run.read("run.json")["attempts"]) == 2


def test_idle_gpus_bring_a_dump_and_a_fault_alone_stops_nothing(bench, driver):
    run = bench.start(JOB, *PATIENT, "--dump-after", "2s")
    train(run, driver)
    driver.set(0, xids="48")
    driver.set(0, 1, **IDLE)
    run.wait_for("GPUs have been idle")
    (bench.folder / "finish").touch()
    assert run.expect(0).folders("incident") == [] and bench.survivors() == []


def test_memory_that_is_not_freed_exits_75_instead_of_restarting(bench, driver):
    run = bench.spawn([*IMPATIENT_SUPERVISE, "--run-dir", "run", *PATIENT, "--", *JOB])
    train(run, driver)
    driver.set(0, **IDLE, mebibytes=4)
    driver.set(1, **IDLE)
    (bench.folder / "fail").touch()
    run.expect(75)
    assert f"20000 MiB on GPU 1 ({uuid(1)})" in run.stderr and len(run.read("run.json")["attempts"]) == 1
