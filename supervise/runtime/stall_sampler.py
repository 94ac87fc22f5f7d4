"""Looks at the ranks' stacks while the job stalls, which is how waiters are told from workers."""

import time

from msgspec.structs import replace

from supervise.judge import wait_state
from supervise.judge.classify import classify
from supervise.judge.clocks import dump_limit, shortest_timeout
from supervise.judge.progress import Progress, follow_progress
from supervise.model.capture import Role
from supervise.model.policy import Policy
from supervise.model.sample import RankSample, Sample
from supervise.model.stacks import Snapshot
from supervise.observe.job import Observer
from supervise.stacks.waiting import is_telemetry, read_state

_STACKS_BUDGET, _RECORDS_BUDGET = 3.0, 0.7


class Lookout:
    """Goes by this node's progress alone: a look costs little and harms nothing."""

    def __init__(self, policy: Policy, observer: Observer) -> None:
        self._policy = policy
        self._observer = observer
        self._progress = Progress()
        self._moved_at = time.monotonic()
        self._usual_gap = 0.0
        self._due = self._moved_at + wait_state.first_look_after(policy, 0)
        self._children_due = self._moved_at + dump_limit(policy)  # there are many, so they are read seldom
        self._debugged: set[int | None] = set()  # ranks with a child in a debugger
        self.sights: dict[int, wait_state.Sight] = {}  # by pid

    @property
    def stalled(self) -> bool:
        return not self._progress.moved

    @property
    def still(self) -> dict[int, Snapshot]:
        """The ranks that have stood in one place for a while, as last seen."""
        return {pid: sight.snapshot for pid, sight in self.sights.items() if wait_state.may_dump_records(sight)}

    def add_looks(self, sample: Sample) -> Sample:
        self._progress = follow_progress(self._progress, sample)
        if self._progress.moved:
            self._usual_gap += (sample.time - self._moved_at - self._usual_gap) / 4
            self._moved_at, self.sights, self._debugged = sample.time, {}, set()
            self._children_due = sample.time + dump_limit(self._policy)
            self._due = sample.time + wait_state.first_look_after(self._policy, self._usual_gap)
            return sample
        stalled = sample.time - self._moved_at
        if sample.time >= self._due and not (
            sample.ending or sample.suspended or wait_state.is_importing(sample, stalled)
        ):
            self._due = sample.time + wait_state.next_look_after(self._policy, stalled) - 0.1
            self._look(sample.time)
        return classify(replace(sample, ranks=tuple(map(self._with_look, sample.ranks))))

    def _look(self, now: float) -> None:
        from supervise.capture.processes import read_stacks  # not needed until a stall

        roster, probes = self._observer.roster, self._observer.probes
        ranks = [rank for rank in roster.ranks.values() if roster.is_python(rank)]
        found = read_stacks(ranks, _STACKS_BUDGET, probes)
        self.sights = {
            pid: wait_state.see(self.sights.get(pid), stacks.snapshot, now)
            for pid, stacks in found.items()
            if stacks.snapshot
        }
        self._observer.meter.telemetry_threads = {
            pid: [thread.id for thread in sight.snapshot if is_telemetry(thread)] for pid, sight in self.sights.items()
        }
        if self._debugged or now >= self._children_due:
            self._children_due = now + shortest_timeout(self._policy) / 3
            children = [p for p in roster.processes if p.role is Role.WORKER and roster.is_python(p)]
            below = read_stacks(children, _STACKS_BUDGET, None)
            self._debugged = {child.rank for child in children if read_state(below[child.pid].snapshot).in_debugger}
        for pid, answer in probes.waits(self.still, _RECORDS_BUDGET, wait_state.summarise).items():
            sight = self.sights[pid] = replace(self.sights[pid], call_timeout=answer.call_timeout)
            # Where two jobs share rank numbers, their records must not be compared.
            if answer.records and not roster.cast.ambiguous:
                self.sights[pid] = wait_state.add_records(sight, answer.records, now)

    def _with_look(self, rank: RankSample) -> RankSample:
        if rank.gone or rank.pid not in self.sights:
            return rank
        return replace(rank, look=wait_state.observed(self.sights[rank.pid], rank.rank in self._debugged))
