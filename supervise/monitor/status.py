"""How the outside sees a live run and speaks to it: status, requests, metrics, messages and the hook."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from supervise.config import Options
from supervise.judge.clocks import dump_limit
from supervise.model.decision import Action, Decision
from supervise.model.durations import format_duration
from supervise.model.run import Run
from supervise.model.sample import Sample
from supervise.model.status import Status
from supervise.model.verdict import Verdict
from supervise.monitor.ranks import Movement, phase_of, rank_rows
from supervise.monitor.requests import take_requests
from supervise.parse.masking import mask, masked_json, printable
from supervise.rundir import files, layout
from supervise.rundir.directory import RunDirectory
from supervise.rundir.lock import status_period

if TYPE_CHECKING:
    from supervise.monitor.notifier import Couriers
    from supervise.monitor.server import Server


class Outlets:
    """After the constructor only `close` waits, and nothing raises. Close it before the run directory."""

    def __init__(self, options: Options, run_directory: RunDirectory, say: Callable[[str], None]) -> None:
        self._directory = run_directory
        self._say = say
        self._policy = options.policy
        self._run = Run(command=())
        self._latest: tuple[Sample, Decision, float] | None = None
        self._movement = Movement()
        self._hung = False
        self._restarting = False
        self._snoozed_until = 0.0
        self._dump_requested = False
        self._status_due = 0.0
        self._couriers: Couriers | None = None
        self._server: Server | None = None
        if options.notify or options.on_event:
            from supervise.monitor import notifier

            self._couriers = notifier.Couriers(options, run_directory, say)
        if options.http:
            from supervise.monitor import server

            self._server = server.serve(options.http, self._view, run_directory, say)
        run_directory.writer.repeat(self._attend)

    @property
    def snoozed(self) -> bool:
        return time.monotonic() < self._snoozed_until

    def take_dump_request(self) -> bool:
        if requested := self._dump_requested:
            self._dump_requested = False
        return requested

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

    def announce(
        self, kind: str, run: Run, verdict: Verdict | None = None, folder: Path | None = None, reason: str = ""
    ) -> None:
        self._run = run
        self._restarting |= kind == "restart"
        if self._couriers:
            self._couriers.send(kind, run, verdict, folder, reason)

    def close(self) -> None:
        self._directory.writer.stop_repeating()
        self._directory.writer.submit(lambda: self._write_status(closed=True))
        if self._couriers:
            self._couriers.close()
        if self._server:
            self._server.close()

    def _view(self) -> tuple[Run, Status, Sample | None]:
        return self._run, self._status(), self._latest[0] if self._latest else None

    def _status(self, closed: bool = False) -> Status:
        now = time.time()
        snoozed_for = round(max(self._snoozed_until - time.monotonic(), 0), 1)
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

    def _attend(self) -> None:
        for kind, seconds in take_requests(self._directory.path):
            if kind == "snooze":
                self._snoozed_until = time.monotonic() + seconds
                self._say(f"snoozed: no stop for {format_duration(seconds)}." if seconds else "the snooze is over.")
            else:
                self._dump_requested = True
            self._directory.event("request", request=kind, seconds=seconds)
            self._status_due = 0.0
        if time.monotonic() >= self._status_due:
            ranks = len(self._latest[0].ranks) if self._latest else 0
            self._status_due = time.monotonic() + status_period(ranks) - 0.2
            self._write_status()

    def _write_status(self, closed: bool = False) -> None:
        files.replace(self._directory.path / layout.STATUS, masked_json(self._status(closed)))
