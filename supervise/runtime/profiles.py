"""Has a profiler write its reports before anything signals the job."""

from collections.abc import Callable, Iterable

from supervise.capture import nsys
from supervise.model.capture import Process
from supervise.runtime.parts import Parts


class Profiles:
    def __init__(self, parts: Parts) -> None:
        self.reports: list[str] = []
        self.profilers: dict[int, Process] = {}  # those that have exited too
        self._parts = parts
        self._ended = False

    def note(self, processes: Iterable[Process]) -> None:
        self.profilers |= {process.pid: process for process in processes if nsys.is_profiler(process)}

    def end(self, live: Iterable[Process], finished: bool, within: float, hurry: Callable[[], bool]) -> None:
        parts, processes = self._parts, list((self.profilers | {process.pid: process for process in live}).values())
        if self._ended or not nsys.under_nsys(processes):
            return
        self._ended = True
        if finished:
            self.reports = nsys.wait_for_reports(processes, parts.say)
        else:
            may_run_again = parts.options.max_restarts or parts.platform.stop_budget is not None
            attempt = parts.history.next_attempt - 1 if may_run_again else None
            within = min(nsys.BUDGET_SECONDS, within)
            self.reports = nsys.end_sessions(processes, attempt, parts.say, within, pause=parts.job.wait, hurry=hurry)
        parts.directory.event("profiles", reports=self.reports)
