"""What counts as progress and life, on real processes without torch."""

import subprocess
import sys

import pytest

from tests.harness import python

STEPS = "import time\nfor step in range(25): print('step', step); time.sleep(0.2)\n"
HANG = "import time; time.sleep(600)\n"
TIGHT = ("--timeout", "3s", "--startup-timeout", "1m")


def test_steps_in_a_file_are_seen(bench):
    run = bench.run(["sh", "-c", '"$@" > train.log', "-", *python(STEPS + HANG)], *TIGHT, exit_code=124)
    assert "at step 24" in run.stderr
    assert "step 24" in (run.run_dir / "attempt-0" / "rank-0.log").read_text()


def test_a_heartbeat_file_is_the_only_progress(bench):
    beats = (
        "import pathlib, time\nfor _ in range(25): pathlib.Path('beat').touch(); time.sleep(0.2)\nprint('no more')\n"
    )
    noise = "for step in range(9999): print('step', step); time.sleep(0.2)"
    assert "no more" in bench.run(python(beats + noise), *TIGHT, "--heartbeat-file", "beat", exit_code=124).stdout


def test_a_users_pattern_is_progress(bench):
    code = "print('step 1'); print('step 2')\n" + STEPS.replace("'step'", "'shard'")
    assert bench.run(python(code), *TIGHT, "--progress-regex", r"shard (\d+)").folders("incident") == []


def test_a_download_into_memory_is_life(bench):
    code = """
import socket, threading, time
server = socket.create_server(('127.0.0.1', 0))
client = socket.create_connection(server.getsockname())
peer, _ = server.accept()
print('step 1')
for _ in range(35):
    peer.sendall(bytes(30_000)); client.recv(30_000, socket.MSG_WAITALL); time.sleep(0.2)
"""
    assert bench.run(python(code), *TIGHT).folders("incident") == []


def test_a_launcher_that_is_still_importing_is_life(bench):
    (bench.folder / "torchrun").write_text("import time\nend = time.time() + 6\nwhile time.time() < end: pass")
    assert bench.run([sys.executable, "torchrun"], "--startup-timeout", "3s").folders("incident") == []


def test_a_busy_telemetry_thread_is_no_life(bench):
    (bench.folder / "wandb").mkdir()
    (bench.folder / "wandb" / "sender.py").write_text("def send():\n    while True: sum(range(1000))")
    code = "import threading, wandb.sender\nthreading.Thread(target=wandb.sender.send).start()\nprint('step 1')\n"
    bench.run(python(code + HANG), *TIGHT, "--busy-timeout", "1h", exit_code=124)


@pytest.mark.parametrize(
    "evaluation",
    [
        "for i in range(30): score(i)",
        "list(concurrent.futures.ThreadPoolExecutor(2).map(score, range(60)))",
        "subprocess.run(['sh', '-c', 'for i in $(seq 30); do echo scored prompt $i; sleep 0.3; done'])",
    ],
    ids=["main thread", "pool", "child"],
)
def test_an_evaluation_that_only_prints_its_count_is_life(bench, evaluation):
    code = "import concurrent.futures, subprocess, time\nprint('step 1'); print('step 2')\n"
    code += f"def score(i): time.sleep(0.3); print('scored prompt', i)\n{evaluation}"
    assert bench.run(python(code), *TIGHT).folders("incident") == []


def test_a_monitor_threads_count_hides_no_hang(bench):
    code = """
import itertools, threading, time
def monitor():
    for i in itertools.count(): print(f"monitor: iteration {i}, load 3"); time.sleep(0.5)
threading.Thread(target=monitor, daemon=True).start()
"""
    run = bench.run(python(code + STEPS + HANG), *TIGHT, exit_code=124)
    assert "HANG: no progress" in run.stderr


def test_steps_that_a_loggers_thread_prints_are_progress(bench):
    code = """
import queue, threading, time
lines = queue.Queue()
threading.Thread(target=lambda: [print(line) for line in iter(lines.get, None)]).start()
print("epoch 0"); print("epoch 1")
for step in range(45): lines.put(f"step {step} loss {1 / (step + 2):.4f}"); time.sleep(0.2)
lines.put(None)
"""
    assert bench.run(python(code), *TIGHT, "--busy-timeout", "3s").folders("incident") == []


@pytest.mark.parametrize(("size", "exit_code"), [(100_000, 0), (100, 124)], ids=["upload", "chatter"])
def test_a_trackers_upload_is_life_and_its_chatter_is_not(bench, size, exit_code):
    (bench.folder / "wandb-core").write_text(f"""
import socket, time
server = socket.create_server(('127.0.0.1', 0))
client, (peer, _) = socket.create_connection(server.getsockname()), server.accept()
for _ in range({80 if exit_code == 0 else 9999}):
    client.sendall(bytes({size})); peer.recv({size}, socket.MSG_WAITALL); sum(range(500_000)); time.sleep(0.1)
""")
    code = "import subprocess, sys\nprint('step 1')\nsubprocess.run([sys.executable, 'wandb-core'])"
    bench.run(python(code), *TIGHT, exit_code=exit_code)


def test_a_flood_of_log_text_is_no_life(bench):
    code = "import time\nprint('step 1')\nwhile True: print('queue is empty ' * 2000); time.sleep(0.1)"
    bench.run(python(code), *TIGHT, exit_code=124)


@pytest.mark.parametrize("wrapper", [[], python("import subprocess, sys; subprocess.run(sys.argv[1:])")])
def test_a_debugger_is_warned_of_and_spared(bench, wrapper):
    job = python("print('step 1'); breakpoint(); print('went on')")
    run = bench.start([*wrapper, *job], *TIGHT, stdin=subprocess.PIPE)
    run.wait_for("paused in a debugger")
    run.process.communicate(b"continue\n")
    assert "went on" in run.expect(0).stdout and run.folders("incident") == []


def test_report_mode_leaves_a_hung_job_running(bench):
    run = bench.start(python("print('step 1'); input()"), *TIGHT, "--on-hang", "report", stdin=subprocess.PIPE)
    assert run.verdict()["schema"] == 1
    run.process.communicate(b"\n")
    assert run.expect(0).folders("incident") == ["incident-1"]


def test_a_job_behind_a_remote_client_is_not_judged_by_its_silence(bench):
    (bench.folder / "docker").symlink_to("/bin/sh")
    job = ["./docker", "-c", "echo step 1; read line"]
    run = bench.start(job, *TIGHT, stdin=subprocess.PIPE)
    run.wait_for("docker runs the job elsewhere")
    bench.start(job, *TIGHT, "--nnodes", 1, run_dir="overruled", stdin=subprocess.PIPE).expect(124)
    run.process.communicate(b"\n")
    assert run.expect(0).folders("incident") == []
