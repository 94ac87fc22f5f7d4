"""Whom SLURM's signals reach, and passing its warning to the ranks that they do not."""

import os
import re
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from supervise import log
from supervise.model.capture import Process, Role
from supervise.system.deadline import call_within
from supervise.system.procfs import handled_signals

WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
# With proctrack/cgroup, the default, a step's signals go to its tasks alone.
EVERY_PROCESS, PROCESS_GROUP = "linuxproc", "pgid"


def wide_reach(environ: Mapping[str, str]) -> str | None:
    """EVERY_PROCESS or PROCESS_GROUP, where the launcher and the ranks get what is sent to a task."""
    try:
        config = call_within(2, Path(environ.get("SLURM_CONF") or "/etc/slurm/slurm.conf").read_bytes)
    except OSError:
        log.note_error()
        return None
    named = re.findall(rb"(?im)^[ \t]*ProctrackType[ \t]*=[ \t]*(?:proctrack/)?(\w+)", config)
    reach = named[-1].decode().lower() if named else None
    return reach if reach in (EVERY_PROCESS, PROCESS_GROUP) else None


def warn_ranks(processes: Sequence[Process], numbers: Sequence[int], reach: str | None) -> int:
    """Give each rank the first of these signals that it has a handler for. Returns how many have one."""
    ranks = [process for process in processes if process.role is Role.RANK and not process.name.startswith("nsys")]
    return sum(_warn(rank.pid, numbers, reach) for rank in ranks)


def _warn(pid: int, numbers: Sequence[int], reach: str | None) -> bool:
    handled = handled_signals(pid) or ()
    number = next((number for number in numbers if number in handled), None)
    try:
        # A second signal could break into the save that the first began.
        has_heard = reach == EVERY_PROCESS or (reach == PROCESS_GROUP and os.getpgid(pid) == os.getpgid(os.getppid()))
        if number is not None and not has_heard:
            os.kill(pid, number)
    except OSError:
        log.note_error()
        return False
    return number is not None
