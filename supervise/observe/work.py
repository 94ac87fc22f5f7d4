"""CPU used and data moved by each process of the job, between two ticks."""

import mmap
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from supervise.model.capture import Process, Role
from supervise.model.sample import Work
from supervise.observe.roles import is_tracker
from supervise.observe.sockets import SocketMeter
from supervise.probe.launchers import is_launcher
from supervise.system import procfs

IDLE = Work(0.0, 0.0)
_TRACKER_READS = 2e6  # bytes a second


class _Totals(NamedTuple):
    cpu: float = 0.0
    reaped_cpu: float = 0.0
    moved: int | None = 0
    faults: int = 0
    scheduling: procfs.Scheduling | None = procfs.Scheduling(0.0, 0)


class Effort(NamedTuple):
    """A process's own work, and that of the children that it has reaped."""

    own: Work
    reaped: Work  # children too short-lived to be seen


def busiest(works: Sequence[Work]) -> Work:
    """Unknown where any one is, unless another is plainly at work."""
    return Work(_highest([work.cpu for work in works]), _highest([work.data for work in works]))


def _highest(readings: list[float | None]) -> float | None:
    highest = max(filter(None, readings), default=0.0)
    return None if None in readings and not highest else highest


class WorkMeter:
    """Turns each process's totals into rates."""

    def __init__(self, now: float) -> None:
        self._time = now
        self._totals: dict[tuple[int, int], _Totals] = {}
        self.telemetry_threads: Mapping[int, Sequence[int]] = {}  # by pid; only stacks can tell them
        self._thread_totals: dict[int, float] = {}
        self._sockets = SocketMeter()
        self._logged: Counter[int | None] = Counter()
        self._logged_before: Counter[int | None] = Counter()

    def measure(
        self,
        now: float,
        processes: Sequence[Process],
        stats: Mapping[int, procfs.Stat],
        logged: Counter[int | None],
        stalled: bool,
    ) -> dict[int, Effort]:
        """By pid, for the processes that can do the job's work. `logged` is all output so far, in bytes by source."""
        # Once it has ranks, a launcher's polling, log copying and key-value store are not the job's work.
        launched = any(process.role is Role.RANK for process in processes)
        workers = [p for p in processes if p.role is not Role.TELEMETRY and not (launched and is_launcher(p.command))]
        workers += [process for process in processes if stalled and is_tracker(process)]
        if not stalled:
            self._sockets.pause()
        over_tcp = self._sockets.moved(process.pid for process in workers) if stalled else {}
        # Output reaches us a little after it is written, so this tick's and the last one's are both left out.
        log_text = logged - self._logged_before
        self._logged_before, self._logged = self._logged, logged.copy()
        elapsed, self._time = max(now - self._time, 0.01), now
        before, self._totals = self._totals, {}
        telemetry_cpu = self._telemetry_cpu()
        efforts = {}
        for process in workers:
            key = (process.pid, process.started)
            old, new = before.get(key, _Totals()), _read_totals(stats[process.pid], stalled)
            self._totals[key] = new
            if process.role is Role.TELEMETRY:
                moved = (_moved(old, new) or 0) if key in before else 0
                upload = _upload(moved, over_tcp.get(process.pid, 0), log_text.total(), elapsed)
                efforts[process.pid] = Effort(Work(0.0, upload), IDLE)
                continue
            cpu = max(new.cpu - old.cpu - telemetry_cpu[process.pid], 0)
            if (cpu or process.role is Role.RANK) and old.scheduling and new.scheduling:
                # On a crowded machine a working process spends most of its time queueing for a core.
                cpu += max(new.scheduling.queued_seconds - old.scheduling.queued_seconds, 0)
            data: float | None = _moved(old, new)
            if data is not None:
                # A filter such as tee both reads and writes it.
                text = log_text[None] + log_text[process.rank] if process.role is Role.RANK else 2 * log_text.total()
                data = round((max(data - text, 0) + over_tcp.get(process.pid, 0)) / elapsed)
            reaped = Work(round((new.reaped_cpu - old.reaped_cpu) / elapsed, 2), 0.0)
            efforts[process.pid] = Effort(Work(round(cpu / elapsed, 2), data), reaped)
        return efforts

    def _telemetry_cpu(self) -> defaultdict[int, float]:
        before, self._thread_totals = self._thread_totals, {}
        used: defaultdict[int, float] = defaultdict(float)
        for pid, threads in self.telemetry_threads.items():
            for thread in threads:
                if (total := procfs.thread_cpu_seconds(pid, thread)) is not None:
                    self._thread_totals[thread] = total
                    used[pid] += total - before.get(thread, total)
        return used


def _upload(moved: int, over_tcp: int, log_text: int, elapsed: float) -> int:
    """A tracker also passes the job's logs on, and reads /proc for its charts, which moves far less than a file."""
    return round(max(over_tcp + (moved if moved / elapsed >= _TRACKER_READS else 0) - 4 * log_text, 0) / elapsed)


def _read_totals(stat: procfs.Stat, stalled: bool) -> _Totals:
    moved = procfs.bytes_moved(stat.pid)
    scheduling = procfs.main_thread_scheduling(stat.pid) if stalled or moved is None else None
    return _Totals(stat.cpu_seconds, stat.reaped_cpu_seconds, moved, stat.major_faults, scheduling)


def _moved(old: _Totals, new: _Totals) -> int | None:
    if old.moved is not None and new.moved is not None:
        return max(new.moved - old.moved, (new.faults - old.faults) * mmap.PAGESIZE)
    # Where ptrace is denied so is /proc/PID/io. But a process that never woke has moved nothing.
    return 0 if old.scheduling and new.scheduling and old.scheduling.turns == new.scheduling.turns else None
