"""Whether the pids that the kernel and the GPU driver report are the ones that we see."""

import os

from supervise import log

HOST_NAMESPACE = "pid:[4026531836]"  # the kernel gives the first namespace this fixed number


def in_host_pid_namespace() -> bool:
    try:
        return os.readlink("/proc/self/ns/pid") == HOST_NAMESPACE
    except OSError:
        log.note_error()
        return False
