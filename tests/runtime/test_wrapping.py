"""A wrapped command behaves as it does without supervise."""

import fcntl
import json
import os
import pty
import re
import select
import signal
import struct
import subprocess
import sys
import termios

import psutil
import pytest

from tests.harness import SUPERVISE, can_unshare, python, wait_until

PATIENT = ("--timeout", "1h")
UNTIL_TOLD = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.02)\n"


def test_arguments_streams_and_exit_code(bench):
    (bench.folder / "in").write_bytes(b"fed \xff in")
    code = "import os, sys; os.write(1, ascii(sys.argv[1:]).encode() + os.read(0, 99))\n"
    code += "os.write(2, b'aside\\n'); sys.exit(7)"
    with open(bench.folder / "in") as stdin:
        run = bench.run(python(code, "a b", "--timeout", "", "--", "\udcff"), exit_code=7, stdin=stdin)
    assert run.stdout == "['a b', '--timeout', '', '--', '\\udcff']fed \ufffd in"
    assert "aside\n" in run.stderr
    assert (run.read("run.json")["exit_code"], run.read("run.json")["state"]) == (7, "crashed")


def test_what_the_job_inherits(bench):
    code = "import json, os, signal\n"
    code += "print(json.dumps([dict(os.environ), len(signal.pthread_sigmask(0, ())), os.read(%d, 9).decode()]))"
    extra, feed = os.pipe()
    os.write(feed, b"extra")
    run = bench.run(python(code % extra), env={"SUPERVISE_SECRET": "s" * 32}, pass_fds=[extra])
    environment, blocked, read = json.loads(run.stdout)
    assert (environment["SUPERVISE_ATTEMPT"], environment["SUPERVISE_RUN_DIR"]) == ("0", str(run.run_dir))
    assert "SUPERVISE_SECRET" not in environment and (blocked, read) == (0, "extra")
    assert len(run.stderr.splitlines()) in (2, 3)


def test_streams_that_share_a_destination_keep_their_order(bench):
    code = "import os\nfor n in range(2000): os.write(1 + n % 2, b'%d\\n' % n)"
    run = bench.run(python(code), stderr=subprocess.STDOUT)
    assert [line for line in run.stdout.splitlines() if line.isdigit()] == list(map(str, range(2000)))


def test_commands_that_cannot_run(bench):
    (bench.folder / "train.py").touch()
    (bench.folder / "no-hash-bang").write_text("exit 3\n")
    (bench.folder / "no-hash-bang").chmod(0o755)
    assert "was not found" in bench.run(["no-such-launcher"], exit_code=127).stderr
    assert "cannot be run" in bench.run(["./train.py"], exit_code=126).stderr
    bench.run(["./no-hash-bang"], exit_code=3)
    bench.run(["sh", "-c", "kill -SEGV $$"], exit_code=139)


@pytest.mark.parametrize("options", [["--timeout", "300"], ["--no-such-flag"], ["--config", "absent.yaml"]])
def test_a_bad_option_starts_nothing(bench, options):
    run = bench.run(["touch", "started"], *options, exit_code=125)
    assert options[0] in run.stderr and not (bench.folder / "started").exists()


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_stop_signal_reaches_the_job_once_and_is_never_followed_by_a_restart(bench, number, send):
    code = f"import signal\nsignal.signal({number:d}, lambda *_: print('handled'))\n"
    code += f"print('ready')\n{UNTIL_TOLD}print('saved')"
    run = bench.start(python(code), "--max-restarts", 3, *PATIENT)
    run.wait_for("ready")
    send(run.process.pid, number)
    run.wait_for("handled")
    run.wait_for("stopping the job")
    (bench.folder / "go").touch()
    assert run.expect(128 + number).stdout.split() == ["ready", "handled", "saved"]


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$@"; true', "-"]], ids=["alone", "below a shell"])
def test_a_job_that_works_on_after_a_signal_outlives_every_limit_of_ours(bench, wrapper):
    code = "import itertools, os, signal, time\nsignal.signal(15, lambda *_: globals().update(told=step))\n"
    code += "for step in itertools.count():\n    print('step', step); time.sleep(0.2)\n"
    code += "    if step > globals().get('told', step) + 30: exit(print('saved'))"
    run = bench.start([*wrapper, *python(code)], "--grace", "1s", env={"SUPERVISE_TERMINATION_GRACE": "3s"})
    run.wait_for("step 2")
    run.process.terminate()
    assert "saved" in run.expect(143).stdout


def test_a_job_that_shows_no_life_after_a_signal_is_killed(bench):
    code = "import signal, time\nsignal.signal(15, signal.SIG_IGN)\nprint('ready')\ntime.sleep(600)"
    run = bench.start(python(code), *PATIENT, env={"SUPERVISE_TERMINATION_GRACE": "3s"})
    run.wait_for("ready")
    run.process.terminate()
    run.expect(143)
    assert bench.survivors() == []


def test_a_second_signal_is_passed_on_too(bench):
    code = "import signal\nsignal.signal(1, lambda *_: print('reloaded'))\nprint('ready')\n"
    run = bench.start(python(code + UNTIL_TOLD), *PATIENT, "--grace", "1h")
    run.wait_for("ready")
    run.process.send_signal(signal.SIGHUP)
    run.wait_for("reloaded")
    run.process.terminate()
    run.expect(129)


def test_other_signals_are_passed_on(bench):
    run = bench.start(
        python("import signal; signal.signal(10, lambda *_: exit()); print('ready')\n" + UNTIL_TOLD), *PATIENT
    )
    run.wait_for("ready")
    run.process.send_signal(signal.SIGUSR1)
    run.expect(0)


def test_on_a_terminal(bench):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 30, 111, 0, 0))
    code = (
        "import os, signal, sys\nsignal.signal(2, lambda *_: print('interrupted'))\n"
        "print('\\rbar 1\\rbar 2', sys.stdout.isatty(), sys.stderr.isatty(), os.get_terminal_size().columns)\n"
        f"print('heard', input())\n{UNTIL_TOLD}"
    )
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    run = bench.start(
        python(code), *PATIENT, env={"RANK": "0"}, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0), **streams
    )
    shown = b""

    def read_until(text):
        nonlocal shown
        while text not in shown:
            assert select.select([screen], [], [], 60)[0], f"{text!r} never came after {shown!r}"
            shown += os.read(screen, 4096)

    read_until(b"\rbar 1\rbar 2 True True 111\r\n")
    os.write(screen, b"typed\n")
    read_until(b"heard typed")
    os.write(screen, b"\x03")
    read_until(b"stopping the job")
    (bench.folder / "go").touch()
    run.expect(130)
    os.write(terminal, b"the end")
    read_until(b"the end")
    assert shown.count(b"interrupted") == 1


def test_closed_standard_streams(bench):
    bench.run(
        ["sh", "-c", "echo out; echo err >&2; exit 4"], exit_code=4, prefix=["sh", "-c", '"$@" <&- >&- 2>&-', "-"]
    )


@pytest.mark.skipif(not can_unshare("--pid", "--fork", "--mount-proc"), reason="needs a pid namespace")
def test_as_pid_1_it_reaps_orphans_and_obeys_sigterm(bench):
    job = ["sh", "-c", "(sh -c 'echo orphan $$' &); echo parent $PPID; exec sleep 600"]
    run = bench.start(job, *PATIENT, prefix=["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"])
    run.wait_for("parent 1\n")
    run.wait_for("orphan")
    (init,) = psutil.Process(run.process.pid).children()
    wait_until(lambda: "sh" not in [child.name() for child in init.children()], "the orphan to be reaped")
    init.terminate()
    run.expect(143)


@pytest.mark.skipif(not can_unshare("--mount"), reason="needs a mount namespace")
def test_a_full_disk_stops_no_healthy_job_and_hides_no_hang(bench):
    (bench.folder / "small").mkdir()
    prefix = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64k none small && exec "$@"', "-"]
    code = "import time\nfor n in range(30): print('step', n, 'x' * 9000); time.sleep(0.2)\ntime.sleep(600)"
    run = bench.run(python(code), run_dir="small/run", prefix=prefix, exit_code=124)
    assert "step 29 " in run.stdout and "HANG" in run.stderr


def test_after_a_hang_daemons_are_cleared_away_and_strangers_are_not(bench):
    with subprocess.Popen(["sleep", "600"]) as stranger:
        try:
            run = bench.run(["sh", "-c", "setsid env -i sleep 600 & echo $!; echo step 1; sleep 600"], exit_code=124)
            assert not psutil.pid_exists(int(run.stdout.split()[0])) and stranger.poll() is None
        finally:
            stranger.kill()


@pytest.mark.parametrize("detach", ["setsid", "nohup", ""])
def test_after_a_success_what_was_left_behind_lives_on_and_is_still_heard(bench, detach):
    run = bench.start(["sh", "-c", f'{detach} "$@" &', "-", *python(UNTIL_TOLD + "print('uploaded')")]).expect(0)
    (bench.folder / "go").touch()
    wait_until(lambda: run.stdout == "uploaded\n", "the upload", lambda: run.console)
    wait_until(lambda: not bench.survivors())


@pytest.mark.skipif(not can_unshare("--mount"), reason="needs a mount namespace")
def test_after_a_success_only_what_holds_a_gpu_is_stopped(bench):
    device = (
        'mkdir dev; touch dev/nvidia-uvm dev/null; mount --bind /dev/null dev/null; mount --rbind dev /dev; exec "$@"'
    )
    job = ["sh", "-c", "setsid sleep 600 3</dev/nvidia-uvm & echo $!; setsid sleep 600 & echo $!"]
    run = bench.start(job, prefix=["unshare", "--mount", "sh", "-c", device, "-"]).expect(0)
    assert [psutil.pid_exists(int(pid)) for pid in run.stdout.split()] == [False, True]


def test_a_logging_loop_and_a_daemon_that_looks_like_a_rank_do_not_spoil_a_success(bench):
    script = '(while sleep 0.5; do echo $RANDOM; done) & RANK=0 "$@" & echo step 1'
    bench.start(["bash", "-c", script, "-", *python("import time; time.sleep(600)")], "--timeout", "1s").expect(0)


@pytest.mark.parametrize(
    ("ending", "attempts"),
    [("", 1), ("1 / 0", 2), ("os.abort()", 2)],
    ids=["finished", "raised", "aborted before its end"],
)
def test_a_job_that_aborts_at_exit_is_run_again_only_if_it_had_not_finished(bench, ending, attempts):
    code = f"import atexit, os\natexit.register(os.abort)\nprint('step 1')\n{ending}"
    run = bench.run(python(code), "--max-restarts", 1, exit_code=134)
    assert len(run.read("run.json")["attempts"]) == attempts, run.console


def test_a_working_folder_that_cannot_be_written(bench):
    prefix = ["sh", "-c", 'cd /proc && exec "$@"', "-"]
    run = bench.spawn([*prefix, *SUPERVISE, "--", "echo", "ran"], env={"TMPDIR": str(bench.folder)}).expect(0)
    (log,) = bench.folder.glob("supervise-*/supervise-runs/*/attempt-0/*.log")
    assert run.stdout == log.read_text() == "ran\n" and str(log.parents[1]) in run.stderr
    bench.start(["echo", "ran"], run_dir="/proc/asked-for").expect(125)


def test_a_child_that_came_through_exec_is_not_the_jobs(bench):
    prefix = ["bash", "-c", 'exec "$@" > >(tee kept; touch tee-ended-by-itself) 2>&1', "-"]
    bench.start(python("import time; print('step 1'); time.sleep(600)"), prefix=prefix).expect(124)
    wait_until((bench.folder / "tee-ended-by-itself").exists)
    assert "exit 124" in (bench.folder / "kept").read_text()


def test_work_sent_to_the_background_runs_to_its_end(bench):
    code = "import time\nend = time.time() + 5\nwhile time.time() < end: pass\nprint('finished')"
    assert "finished" in bench.run(["sh", "-c", '"$@" &', "-", *python(code)]).stdout


def test_attempts_are_numbered_on_in_a_used_run_directory(bench):
    job = ["sh", "-c", "echo attempt $SUPERVISE_ATTEMPT"]
    assert [bench.run(job).stdout for _ in range(2)] == ["attempt 0\n", "attempt 1\n"]


def test_help_and_no_command(bench):
    assert re.search(r"--max-restarts[\s\S]*diagnose", bench.spawn([*SUPERVISE, "--help"]).expect(0).stdout)
    assert "no command" in bench.spawn(SUPERVISE).expect(125).stderr


def test_the_supervisor_never_imports_torch():
    code = "import sys, supervise.runtime.watchdog, supervise.cli.dump; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
