"""Questions about a process that its pid alone cannot answer, since pids are used again."""

import os
import time
from pathlib import Path

from supervise import log
from supervise.model.capture import Process
from supervise.system.procfs import read_stat

CLOCK_SLACK = 0.1


def is_running(process: Process) -> bool:
    stat = read_stat(process.pid)
    return stat is not None and stat.alive and stat.started == process.started


def written_since_start(path: Path, process: Process) -> bool:
    """False for a file that an earlier run left under the same name, and for one that is not there."""
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - process.started / os.sysconf("SC_CLK_TCK")
    try:
        return path.stat().st_mtime >= time.time() - age - CLOCK_SLACK
    except OSError:
        log.note_error()
        return False
