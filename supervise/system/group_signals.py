"""Tells a signal that was sent to our whole process group from one that was sent to us alone."""

import os
import re
import shutil
import signal
import subprocess
import time

from supervise import log
from supervise.system.linux import signal_me_when_parent_dies
from supervise.system.procfs import read_file

_SENDER_TIMEOUT = 0.02  # systemd and SLURM signal one process after another


class GroupSignalDetector:
    """A `cat` in our group that inherits our blocked signals, so that whatever the group gets stays pending in it.

    Passing on what the job already has would break into a handler that is saving.
    """

    def __init__(self) -> None:
        self.pid: int | None = None
        self._heard: set[int] = set()
        reading, self._lifeline = os.pipe()  # never written: it ends when we do
        with log.suppress(OSError):
            cat = subprocess.Popen(
                [shutil.which("cat") or "cat"],
                env={},
                stdin=reading,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                preexec_fn=lambda: signal_me_when_parent_dies(signal.SIGKILL),  # it may have been stopped with us
            )
            self.pid, cat.returncode = cat.pid, 0  # Popen must never wait: the guardian is the one reaper
        os.close(reading)

    def also_got(self, number: int) -> bool:
        """A pending signal cannot be cleared from outside, so it can tell only once for each kind."""
        if self.pid is None or number in self._heard:
            return False
        time.sleep(_SENDER_TIMEOUT)
        pending = re.search(rb"ShdPnd:\s*([0-9a-f]+)", read_file(self.pid, "status") or b"")
        if pending and int(pending[1], 16) >> (number - 1) & 1:
            self._heard.add(number)
        return number in self._heard

    def dismiss(self) -> None:
        if self.pid is not None:  # not yet reaped, so the pid is still its own
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
