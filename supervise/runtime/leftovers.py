"""Processes that outlive a command that succeeded: is any of it work to be watched to its end?"""

import os

from supervise import log
from supervise.judge.life import liveliness
from supervise.model.capture import Process, Role
from supervise.model.sample import Sample
from supervise.observe.process_table import Roster
from supervise.probe.launchers import is_launcher
from supervise.system.procfs import holds_gpu

_QUIET_SECONDS = 3.0


class Leftovers:
    def __init__(self, roster: Roster, guardian: int) -> None:
        self.lasting = False
        self.training = False  # then they are judged like any job; mere leftovers can be no hang
        self._roster = roster
        self._guardian = guardian
        self._first: Sample | None = None
        self._active_at = 0.0

    def at_work(self, sample: Sample) -> bool:
        """Output is no reason to wait: a wrapper's logging loop would print for ever."""
        left = [process for process in self._roster.processes if process.role is not Role.TELEMETRY]
        if not left:
            return False
        if self._first is None:
            self._first, self._active_at = sample, sample.time
        live = [rank for rank in sample.ranks if not rank.gone]
        stepping = bool(live) and sample.step not in (None, self._first.step)
        self.training = stepping or any(rank.joined for rank in live) or any(is_launcher(p.command) for p in left)
        if self.training or ((liveliness(sample) or 0) >= 1 and not all(map(self._is_detached, left))):
            self._active_at = sample.time
        if sample.time - self._first.time > 2 * _QUIET_SECONDS and not self.lasting:
            self.lasting = True
            log.info(f"the command has finished, but {len(left)} of its processes still work; waiting for them.")
        return sample.time - self._active_at < _QUIET_SECONDS

    def _is_detached(self, process: Process) -> bool:
        """It has a session of its own, and no GPU: whoever started it did not mean to wait for it."""
        try:
            return os.getsid(process.pid) != os.getsid(self._guardian) and not holds_gpu(process.pid)
        except OSError:
            log.note_error()
            return True
