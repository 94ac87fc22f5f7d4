"""The launcher that imports torch ahead of a restart. A small `torch` and `torchrun` here show what each one met."""

import contextlib
import json
import os
import signal
import sys

import psutil
import pytest

from supervise.model.decision import Action, Decision, Ending, EndKind
from supervise.probe import standby
from supervise.probe.launchers import is_launcher
from supervise.runtime.standby import restart_is_near, standby_command
from tests.harness import torchrun, wait_until

TORCH = """
import os, sys
imported_in = os.environ["SUPERVISE_ATTEMPT"]
os.environ["SET_BY_TORCH"] = "1"
print("torch is imported")
open(f"imported-{os.getpid()}", "w").close()
if os.path.exists("broken"):
    raise ImportError("torch is broken")
"""
LAUNCHER = """
import json, os, sys, time
import torch

met = {"argv": sys.argv, "path": sys.path, "name": __name__, "imported_in": torch.imported_in}
met |= {"environment": dict(os.environ), "descriptors": sorted(os.listdir("/proc/self/fd")), "group": os.getpgrp()}
attempt = os.environ["SUPERVISE_ATTEMPT"]
with open(f"met-{attempt}", "w") as file:
    json.dump(met, file)
print("to stdout in attempt", attempt)
print("to stderr in attempt", attempt, file=sys.stderr)
if attempt != "0":
    sys.exit(7 * os.path.exists("fail"))
print("step 1")
while not os.path.exists("go-on"):
    time.sleep(0.1)
for step in range(2, 10**6):
    print("step", step)
    time.sleep(0.1)
    if os.path.exists("finish"):
        break
"""
RESTART = ("--max-restarts", 1)


@pytest.fixture
def launcher(bench):
    folder = bench.folder / "bin"
    folder.mkdir()
    (folder / "torch.py").write_text(TORCH)
    (folder / "torchrun").write_text(f"#!{sys.executable}\n{LAUNCHER}")
    (folder / "torchrun").chmod(0o755)
    bench.environment["PATH"] = f"{folder}{os.pathsep}{bench.environment['PATH']}"
    return ["torchrun", "a b", os.fsdecode(b"caf\xe9"), ""]


def met(bench, attempt):
    return json.loads((bench.folder / f"met-{attempt}").read_text())


def await_standby(bench, launcher):
    """With the watchdog's clocks stopped, so that nothing happens to the job until the test has acted."""
    run = bench.start(launcher, *RESTART, "--timeout", "10s")
    wait_until(lambda: len(list(bench.folder.glob("imported-*"))) == 2, "the standby", lambda: run.console)
    watchdog = run.watchdog
    watchdog.suspend()
    (waiting,) = standbys(bench)
    return run, watchdog, waiting


def test_the_released_launcher_meets_what_a_new_one_would(bench, launcher):
    run = bench.run(launcher, *RESTART)
    first, second = met(bench, 0), met(bench, 1)
    assert second["imported_in"] == "0"
    differences = {name for name, _ in first["environment"].items() ^ second["environment"].items()}
    assert differences == {"SUPERVISE_ATTEMPT", "TORCH_FR_DUMP_TEMP_FILE"}
    assert first | {"environment": None} == second | {"environment": None}
    assert "to stdout in attempt 1" in run.stdout and "to stderr in attempt 1" in run.stderr
    assert "stopped 1 process;" in run.stderr and run.stdout.count("torch is imported") == 1


def test_its_exit_code_is_the_jobs(bench, launcher):
    (bench.folder / "fail").touch()
    bench.run(launcher, *RESTART, exit_code=7)


def test_it_is_dismissed_when_the_job_moves_again(bench, launcher):
    run, watchdog, waiting = await_standby(bench, launcher)
    (bench.folder / "go-on").touch()
    run.wait_for("step 3")
    watchdog.resume()
    wait_until(lambda: not waiting.is_running(), "its dismissal")
    (bench.folder / "finish").touch()
    assert run.expect(0).folders("incident") == []


@pytest.mark.parametrize(("number", "imported_in"), [(signal.SIGKILL, "1"), (signal.SIGSTOP, "0")])
def test_the_restart_survives_its_death_or_freezing(bench, launcher, number, imported_in):
    run, watchdog, waiting = await_standby(bench, launcher)
    waiting.send_signal(number)
    watchdog.resume()
    run.expect(0)
    assert met(bench, 1)["imported_in"] == imported_in and bench.survivors() == []


@pytest.mark.parametrize("victim", ["guardian", "watchdog"])
def test_it_does_not_outlive_the_supervisor(bench, launcher, victim):
    run, watchdog, waiting = await_standby(bench, launcher)
    (watchdog if victim == "watchdog" else psutil.Process(run.process.pid)).kill()
    wait_until(lambda: waiting not in bench.survivors(), "its end")
    assert not (bench.folder / "met-1").exists()


def test_an_import_that_fails_is_the_launchers_to_report(bench, launcher):
    run = bench.start(launcher, *RESTART)
    run.wait_for("step 1")
    (bench.folder / "broken").touch()
    assert "ImportError: torch is broken" in run.expect(1).stderr
    assert "standby.py" not in run.stderr


@pytest.mark.parametrize("program", [["torchrun"], [sys.executable, "-m", "torch.distributed.run"]])
def test_a_crash_under_a_released_torchrun_is_diagnosed(bench, program):
    (script := bench.folder / "job.py").write_text(
        "import os, sys, time\n"
        "print('step 1')\n"
        "if os.environ['RANK'] == '1':\n"
        "    raise ValueError('row 17 has no label')\n"
        "time.sleep(3600)\n"
    )
    run = bench.run([*program, *torchrun(script)[1:]], *RESTART, "--timeout", "2m", exit_code=1)
    assert "standby.py" in run.stderr  # in torchrun's own traceback
    told = [(v["cause"], v["culprit_ranks"], v["where"]) for v in map(run.verdict, run.folders("incident"))]
    assert told == [("user-error", [1], "job.py:4 in <module>")] * 2


LEAVER = """
import os, signal, sys, time
import torch.distributed as dist

signal.signal(signal.SIGTERM, signal.SIG_IGN)  # keeps the launcher from exiting
dist.init_process_group("gloo")
dist.barrier()
if os.environ["SUPERVISE_ATTEMPT"] == "0" and dist.get_rank() == 1:
    {leave}
step = 0
while not os.path.exists("finish"):
    print("step", step := step + 1, flush=True)
    time.sleep(0.1)
"""


def standbys(bench):
    found = []
    for process in bench.survivors():
        with contextlib.suppress(psutil.Error):
            found += [process] * (standby.__file__ in process.cmdline())
    return found


def start_leaver(bench, leave):
    (script := bench.folder / "job.py").write_text(LEAVER.format(leave=leave))
    return bench.start(["torchrun", *torchrun(script)[1:]], *RESTART, "--timeout", "2m")


@pytest.mark.parametrize("leave", ["os.kill(os.getpid(), signal.SIGKILL)", "raise ValueError"])
def test_it_starts_as_soon_as_a_rank_dies(bench, leave):
    run = start_leaver(bench, leave)
    wait_until(lambda: standbys(bench), "the standby", lambda: run.console)
    assert run.folders("incident") == []
    (bench.folder / "finish").touch()
    assert run.expect(0).verdict()["culprit_ranks"] == [1]


def test_it_is_dismissed_when_the_job_outlives_that_rank(bench):
    run = start_leaver(bench, "os._exit(0)")
    wait_until(lambda: standbys(bench), "the standby", lambda: run.console)
    wait_until(lambda: not standbys(bench), "its dismissal")
    (bench.folder / "finish").touch()
    assert run.expect(0).folders("incident") == []


def test_a_rank_that_ends_well_starts_none(bench):
    run = start_leaver(bench, "sys.exit(0)")
    run.wait_for("step 20")
    assert standbys(bench) == []
    (bench.folder / "finish").touch()
    run.expect(0)


@pytest.mark.parametrize(
    ("first_line", "python"),
    [
        ("#!/opt/venv/bin/python3.11", "/opt/venv/bin/python3.11"),
        ("#!/usr/bin/env python3", "python3"),
        ("#!/usr/bin/python3 -sP", None),
        ("#!/opt/a=b/python", None),  # env would take it for a variable
        ("#!/bin/sh", None),
        ("python", None),
    ],
)
def test_only_a_plain_python_script_can_stand_by(tmp_path, first_line, python):
    (script := tmp_path / "accelerate").write_text(f"{first_line}\nmain()\n")
    script.chmod(0o755)
    command = standby_command(["accelerate", "launch", "train.py"], str(tmp_path))
    assert command == (python and [python, standby.__file__, str(script), "launch", "train.py"])
    assert not command or is_launcher(command)


@pytest.mark.parametrize("command", ["python train.py", "python -u -m torch.distributed.run a.py", "nsys torchrun"])
def test_other_commands_start_anew(command):
    assert standby_command(command.split(), None) is None


def test_a_restart_is_near_in_the_last_seconds_of_a_stall_and_after_a_failure():
    def near(action=Action.WATCH, stalled_for=0.0, stop_in=None, kind=None):
        return restart_is_near(Decision(action, "", stalled_for, stop_in, ending=kind and Ending(kind, 1, "")))

    assert near(stalled_for=296, stop_in=4) and near(Action.END, kind=EndKind.CRASHED)
    assert not near(stalled_for=200, stop_in=100) and not near(stalled_for=1, stop_in=3) and not near(stalled_for=999)
    assert not near(Action.END, kind=EndKind.FINISHED) and not near(Action.REPORT, 300, kind=EndKind.HUNG)
