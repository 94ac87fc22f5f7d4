import signal
import subprocess
import sys
import time

import pytest

from supervise.capture import stacks
from supervise.system.procfs import read_stat

WITH_A_NATIVE_THREAD = """
import ctypes
libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
libc.pthread_create(ctypes.byref(thread), None, libc.pause, None)
libc.pthread_setname_np(thread, b"NCCL (proxy)")
def wait_for_input():
    while True:
        print(input(), flush=True)
wait_for_input()
"""


@pytest.fixture
def rank():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", WITH_A_NATIVE_THREAD], **pipes) as process:
        try:
            assert answers(process)
            yield process
        finally:
            process.kill()


def answers(process):
    process.stdin.write(b"hello\n")
    return process.stdout.readline() == b"hello\n"


def test_a_thread_without_python_is_captured_by_name(rank):
    threads = {thread.id: thread for thread in stacks.native_threads(rank.pid, 120)}
    assert "wait_for_input" in [frame.function for frame in threads.pop(rank.pid).frames]
    (proxy,) = threads.values()
    assert proxy.name == "NCCL (proxy)" and "pause" in proxy.frames[0].function and "libc" in proxy.frames[0].file
    assert answers(rank)


def test_a_pystack_that_dies_while_attaching_leaves_no_rank_stopped(rank, tmp_path, monkeypatch):
    dying = tmp_path / "pystack"
    dying.write_text('#!/bin/sh\nkill -STOP "$4"\nexit 1\n')
    dying.chmod(0o755)
    monkeypatch.setattr(stacks, "find_program", lambda name: str(dying))
    assert stacks.native_threads(rank.pid, 60) is None
    assert answers(rank)


def test_a_rank_that_somebody_stopped_stays_stopped(rank):
    rank.send_signal(signal.SIGSTOP)
    while read_stat(rank.pid).state != "T":
        time.sleep(0.01)
    assert stacks.native_threads(rank.pid, 60) is None and read_stat(rank.pid).state == "T"
