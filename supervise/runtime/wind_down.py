"""From a signal to stop until the job has left. While it works on, it is for the sender to escalate."""

import contextlib
import os
import signal
import time

from msgspec.structs import replace

from supervise.judge.clocks import Clocks, advance
from supervise.judge.limits import outlasts_signal
from supervise.model.sample import Sample, StopSignal
from supervise.observe.job import Observer
from supervise.runtime.parts import Parts
from supervise.runtime.profiles import Profiles
from supervise.system.stopping import SIGNAL_PATIENCE, send_signal

_BUDGET_MARGIN = 3.0  # of the platform's time, for the last words
_SAME_SIGTERM = 2.0  # SLURM sends it twice, and the second could break into a handler that is saving


class WindDown:
    def __init__(self, parts: Parts, observer: Observer, profiles: Profiles) -> None:
        self.signal: StopSignal | None = None
        self.lifeless = False  # by what this node shows
        self._parts = parts
        self._observer = observer
        self._roster = observer.roster
        self._profiles = profiles
        self._clocks = Clocks()
        self._began = self._sigterm_at = float("-inf")
        self._reached_group = False
        self._told_orphans: set[int] = set()

    def pass_signals_on(self) -> None:
        """As if there were no supervise: to the top process alone."""
        for received in self._parts.job.take_stop_signals():
            self._reached_group |= received.reached_job
            self.pass_on(received.number, received.reached_job)

    def pass_on(self, number: int, reached_job: bool = False) -> None:
        parts = self._parts
        if self.signal is None:
            self._began = time.monotonic()
            patience = max(parts.options.grace, SIGNAL_PATIENCE)
            self.signal = StopSignal(number, min(patience, self.time_left))
            parts.say(f"got {signal.Signals(number).name}; stopping the job, which has time for as long as it works.")
            self._observer.refresh()
            self._profiles.end(self._roster.processes, False, self.time_left, lambda: parts.job.hurried)
        repeated = number == signal.SIGTERM and time.monotonic() - self._sigterm_at < _SAME_SIGTERM
        self._sigterm_at = time.monotonic() if number == signal.SIGTERM else self._sigterm_at
        if not reached_job and not repeated:
            parts.job.signal_top(number)
        parts.job.announce_signal_passed(self.signal.number)

    @property
    def time_left(self) -> float:
        """Until shortly before the platform's SIGKILL, if the signal was its last warning."""
        budget = self._parts.platform.stop_budget
        if budget is None or self._began < 0:
            return float("inf")
        return self._began + budget - min(_BUDGET_MARGIN, budget / 4) - time.monotonic()

    def follow(self, sample: Sample) -> Sample:
        sample = replace(sample, stop_signal=self.signal) if self.signal else sample
        if self.signal:
            self._clocks = advance(self._clocks, sample, self._parts.options.policy)
            self.lifeless = outlasts_signal(self._clocks, sample)
            self._tell_orphans()
        return sample

    @property
    def job_has_left(self) -> bool:
        job, roster = self._parts.job, self._roster
        top_runs = job.top is not None and job.exit_code is None
        return job.hurried or not (top_runs or any(map(roster.is_python, roster.ranks.values())))

    def _tell_orphans(self) -> None:
        """A wrapper script dies of the signal and passes nothing on."""
        if self._parts.job.exit_code is None:
            return
        left = self._roster.stats
        for process in left.values():
            if process.parent not in left and process.pid not in self._told_orphans:
                self._told_orphans.add(process.pid)
                with contextlib.suppress(OSError):
                    if not (self._reached_group and os.getpgid(process.pid) == os.getpgid(self._parts.job.guardian)):
                        send_signal(process.pid, process.started, signal.SIGTERM)
