"""The state of a live run, for status.json and --http."""

import time

import msgspec

from supervise.judge.clocks import dump_limit
from supervise.model.decision import Action, Decision
from supervise.model.event import Event
from supervise.model.policy import Policy
from supervise.model.run import Run
from supervise.model.sample import Sample
from supervise.model.status import Status
from supervise.monitor.ranks import Movement, phase_of, rank_rows
from supervise.monitor.requests import ControlRequests
from supervise.parse.masking import mask, masked_json, printable
from supervise.rundir import files, layout
from supervise.rundir.directory import RunDirectory
from supervise.rundir.lock import status_period


class StatusPublisher:
    """Keeps status.json current. Nothing here waits or raises. Close it before the run directory."""

    def __init__(self, directory: RunDirectory, policy: Policy, requests: ControlRequests) -> None:
        self._directory = directory
        self._policy = policy
        self._requests = requests
        self._run = Run(command=())
        self._latest: tuple[Sample, Decision, float] | None = None
        self._movement = Movement()
        self._hung = self._restarting = False
        self._status_due = 0.0
        self._requests_shown = 0
        directory.writer.repeat(self._write_if_due)

    def publish(self, run: Run, sample: Sample, decision: Decision) -> None:
        before = self._latest
        if not before or before[0].attempt != sample.attempt or decision.stalled_for < before[1].stalled_for:
            self._hung = False
        self._hung |= decision.action is Action.REPORT
        if not before or before[0] is not sample:
            self._movement.note(sample)
        self._run, self._latest, self._restarting = run, (sample, decision, time.time()), False
        if not before or decision.action is not Action.WATCH:
            self._status_due = 0.0

    def note_event(self, event: Event) -> None:
        self._run = event.run
        self._restarting |= event.kind == "restart"

    def close(self) -> None:
        self._directory.writer.stop_repeating()
        self._directory.writer.submit(lambda: self._write_status(closed=True))

    def view(self) -> tuple[Run, Status, Sample | None]:
        return self._run, self._status(), self._latest[0] if self._latest else None

    def _status(self, closed: bool = False) -> Status:
        now = time.time()
        snoozed_for = round(self._requests.snoozed_for, 1)
        status = Status(host=self._run.host, written=now, closed=closed, snoozed_for=snoozed_for)
        if not self._latest:
            return status
        sample, decision, sampled = self._latest
        phase = phase_of(sample, decision, dump_limit(self._policy))
        return msgspec.structs.replace(
            status,
            sampled=sampled,
            attempt=sample.attempt,
            phase="restarting" if self._restarting else "hung" if self._hung and phase != "stopping" else phase,
            reason=printable(mask(decision.reason)),
            step=sample.step,
            stalled_for=round(decision.stalled_for, 1),
            stop_in=decision.stop_in,
            ranks=rank_rows(sample, phase, self._movement),
        )

    # What follows runs on the writer's thread.

    def _write_if_due(self) -> None:
        if time.monotonic() >= self._status_due or self._requests_shown != self._requests.taken:
            self._requests_shown = self._requests.taken
            ranks = len(self._latest[0].ranks) if self._latest else 0
            self._status_due = time.monotonic() + status_period(ranks) - 0.2
            self._write_status()

    def _write_status(self, closed: bool = False) -> None:
        files.replace(self._directory.path / layout.STATUS, masked_json(self._status(closed)))
