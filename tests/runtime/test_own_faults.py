"""Whatever happens to supervise: a healthy job runs on, and a killed supervisor leaves nothing behind."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.harness import SUPERVISE, can_unshare, python, wait_until

STEPS_UNTIL_TOLD = """
import itertools, os, time
for step in itertools.count():
    print('step', step)
    if os.path.exists('go'):
        print('finished')
        raise SystemExit(5)
    time.sleep(0.05)
"""
# Hangs, deaf to SIGTERM, beside a daemon; one checkpoint is whole and a newer one is torn.
STUBBORN = """
import os, pickle, signal, subprocess, time, zipfile
signal.signal(signal.SIGTERM, lambda *_: print('ignored'))
if not os.path.exists('out'):
    os.mkdir('out')
    for step in (1, 2):
        with zipfile.ZipFile(f'out/step-{step}.pt', 'w') as archive:
            archive.writestr('archive/data.pkl', pickle.dumps({'step': step}, 2))
            archive.writestr('archive/version', '3\\n')
    os.truncate('out/step-2.pt', 40)
else:
    open(os.environ['SUPERVISE_CHECKPOINT']).close()
subprocess.run(['sh', '-c', 'setsid sleep 600 &'])
print('step 2, in attempt', os.environ['SUPERVISE_ATTEMPT'])
time.sleep(600)
"""
PHASES = {
    "start": "watching steps",
    "watching": "in attempt 0",
    "capture": "no progress for",
    "stop": "ignored",
    "setting aside": "restart 1 of",
    "relaunch": "going on from",
}


def press_ctrl_c_until_it_ends(run):
    wait_until(lambda: run.process.send_signal(signal.SIGINT) or run.process.poll() is not None)


def start_stubborn(bench, restarts, **settings):
    options = ("--timeout", "2s", "--grace", "1s", "--max-restarts", restarts, "--checkpoint-dir", "out")
    return bench.start(python(STUBBORN), *options, **settings)


def assert_nothing_is_left_or_lost(bench, run):
    wait_until(lambda: not bench.survivors(), "every process to end", lambda: run.console)
    assert {path.name for path in bench.folder.rglob("*.pt")} == {"step-1.pt", "step-2.pt"}
    assert (bench.folder / "out" / "step-1.pt").exists()


def finish(bench, run):
    (bench.folder / "go").touch()
    assert "finished" in run.expect(5).stdout
    assert bench.survivors() == []


def test_the_job_outlives_the_watchdog(bench):
    run = bench.start(python(STEPS_UNTIL_TOLD))
    run.wait_for("step 3")
    run.watchdog.kill()
    run.wait_for("runs on unwatched")
    finish(bench, run)


def test_the_job_and_its_exit_code_outlive_a_frozen_watchdog(bench):
    run = bench.start(python(STEPS_UNTIL_TOLD))
    run.wait_for("step 3")
    run.watchdog.suspend()
    finish(bench, run)


def test_the_job_outlives_its_run_directory(bench):
    run = bench.start(python(STEPS_UNTIL_TOLD))
    run.wait_for("step 3")
    shutil.rmtree(run.run_dir, ignore_errors=True)
    run.wait_for("step 60")
    finish(bench, run)


def test_a_suspended_job_is_not_hung(bench):
    run = bench.start(python(STEPS_UNTIL_TOLD), "--timeout", "2s")
    run.wait_for("step 3")
    cat = bench.start(["sleep", "600"], "--startup-timeout", "4s", run_dir="cat")
    os.killpg(run.process.pid, signal.SIGSTOP)
    cat.expect(124)  # so the first has stood still for longer than its limit
    os.killpg(run.process.pid, signal.SIGCONT)
    finish(bench, run)


@pytest.mark.parametrize(
    ("phase", "victim"),
    [
        *((phase, victim) for phase in PHASES for victim in ("guardian", "watchdog")),
        # These differ only before the launch, while it watches, and in the stop.
        *((phase, victim) for phase in ("start", "watching", "stop") for victim in ("frozen watchdog", "signals")),
    ],
)
def test_a_blow_at_any_phase_leaves_no_process_and_loses_no_checkpoint(bench, phase, victim):
    run = start_stubborn(bench, 9)
    run.wait_for(PHASES[phase])
    if victim == "guardian":
        run.process.kill()
    elif victim == "watchdog":
        run.watchdog.kill()
        if "runs on unwatched" in run.wait_for("the watchdog has died.*")[0]:
            press_ctrl_c_until_it_ends(run)
    else:
        if victim == "frozen watchdog":
            run.watchdog.suspend()
        for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGHUP):
            run.process.send_signal(number)
        press_ctrl_c_until_it_ends(run)
    assert run.wait() != 0
    wait_until(lambda: not bench.survivors(), "every process to end", lambda: run.console)
    if phase != "start":
        assert_nothing_is_left_or_lost(bench, run)
        bench.spawn([*SUPERVISE, "report", "run"]).expect(0)


@pytest.mark.parametrize(
    ("phase", "blow"), [("start", signal.SIGKILL), ("capture", signal.SIGSTOP), ("setting aside", signal.SIGKILL)]
)
def test_the_loop_goes_on_without_helpers_stdout_or_run_directory(bench, phase, blow):
    reader = bench.spawn(["cat"], stdin=subprocess.PIPE)
    with reader.process.stdin as pipe:
        run = start_stubborn(bench, 1, stdout=pipe)
    wait_until(lambda: PHASES[phase] in reader.stdout + run.stderr, phase, lambda: run.console)
    reader.process.kill()
    cat = next(child for child in psutil.Process(run.process.pid).children() if child.name() == "cat")
    for helper in (cat, *run.watchdog.children()):
        with contextlib.suppress(psutil.NoSuchProcess):
            helper.send_signal(blow)
    shutil.rmtree(run.run_dir, ignore_errors=True)
    assert run.expect(124).stderr.count("HANG") == 2
    assert_nothing_is_left_or_lost(bench, run)
    bench.spawn([*SUPERVISE, "report", "run"]).expect(0)


@pytest.mark.skipif(not can_unshare("--mount"), reason="needs a mount namespace")
@pytest.mark.parametrize("phase", PHASES)
def test_the_loop_goes_on_when_the_disk_fills(bench, phase):
    (bench.folder / "small").mkdir()
    script = 'mount -t tmpfs -o size=8m none small && "$@"; code=$?; cp -r small/run kept; exit $code'
    run = start_stubborn(bench, 1, run_dir="small/run", prefix=["unshare", "--mount", "sh", "-c", script, "-"])
    run.wait_for(PHASES[phase])
    with pytest.raises(OSError, match="No space"):
        Path(f"/proc/{run.process.pid}/cwd/small/ballast").write_bytes(bytes(9 << 20))
    assert run.expect(124).stderr.count("HANG") == 2
    assert_nothing_is_left_or_lost(bench, run)
    bench.spawn([*SUPERVISE, "report", "kept"]).expect(0)


def test_a_save_outlasts_the_watchdog(bench):
    code = """
import signal, time
def save(*_):
    print('saving')
    with open('state', 'wb', buffering=0) as file:
        for _ in range(40):
            file.write(bytes(100_000)); time.sleep(0.1)
    raise SystemExit
signal.signal(signal.SIGTERM, save)
print('ready'); time.sleep(600)
"""
    run = bench.start(python(code), "--grace", "1s")
    run.wait_for("ready")
    run.process.terminate()
    run.wait_for("saving")
    run.watchdog.kill()
    assert run.expect(143).stdout.count("saving") == 1
    assert (bench.folder / "state").stat().st_size == 4_000_000


def test_when_both_processes_are_killed_the_launcher_is_still_told(bench):
    run = bench.start(
        python(STEPS_UNTIL_TOLD.replace("print('step', step)", "step or print('step 0')")), "--timeout", "1h"
    )
    run.wait_for("step 0")
    watchdog = run.watchdog
    watchdog.suspend()
    run.process.kill()
    watchdog.kill()
    wait_until(lambda: not bench.survivors(), "the job to end")


def test_two_jobs_on_one_node_are_kept_apart(bench):
    healthy = bench.start(python(STEPS_UNTIL_TOLD), run_dir="healthy")
    healthy.wait_for("step 3")
    assert "in use" in bench.start(["true"], run_dir="healthy").expect(125).stderr
    bench.start(python("import time; print('step 1'); time.sleep(600)"), "--timeout", "2s").expect(124)
    finish(bench, healthy)


@pytest.mark.skipif(os.geteuid() != 0, reason="the whole suite already runs unprivileged")
def test_as_an_unprivileged_user(bench):
    # The user may read the interpreter wherever root installed it, and has no other privilege.
    # Without the securebit access(2) ignores that right, and py-spy is not found in a private checkout.
    prefix = (
        "setpriv --reuid 65534 --regid 65534 --clear-groups --inh-caps +dac_read_search --ambient-caps +dac_read_search"
        " --securebits +no_setuid_fixup"
    )
    bench.folder.chmod(0o777)
    code = "import time\ndef doze(): time.sleep(600)\nprint('step 1'); doze()"
    run = bench.run(python(code), "--timeout", "2s", prefix=prefix.split(), exit_code=124)
    assert "doze" in Path(run.run_dir, "incident-1/stacks/rank-0.txt").read_text()
