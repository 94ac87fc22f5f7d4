"""One run, from top to bottom: attempts, until one is the last."""

import os
import socket
import time
from collections.abc import Mapping

from supervise.capture import nccl, nsys
from supervise.errors import EXIT_RETRY_ELSEWHERE, SuperviseError
from supervise.judge.restart import Aftermath, decide_restart
from supervise.model.decision import Ending, EndKind, signal_ending
from supervise.model.durations import format_duration
from supervise.model.record import Record
from supervise.runtime.attempt import Attempt, Outcome
from supervise.runtime.introduction import introduce
from supervise.runtime.parts import Parts, shown_path

# The slowest node may wait for a save, a profiler and its GPUs before it reports.
_AFTERMATH_PATIENCE = 20 * 60.0
_FAILURES = (EndKind.HUNG, EndKind.CRASHED, EndKind.NODE_LOST)


class _NodeReport(Record, frozen=True):
    still_held: tuple[str, ...] = ()
    newest_step: int | None = None


def run(parts: Parts) -> int:
    for line in introduce(parts):
        parts.tell(line)
    for warning in (*nsys.command_warnings(parts.platform.command), *nccl.environment_warnings(os.environ)):
        parts.tell(warning)
    parts.record("started", "supervise started")
    try:
        if parts.platform.topology.node_rank == 0:
            parts.resumer.open_ledger(_run_name(parts))
        ending = _attempts(parts)
    except SuperviseError as error:
        parts.job.wait(0)
        refusal = Ending(EndKind.REFUSED, error.exit_code, str(error))
        ending = signal_ending(parts.job.stop_signal.number) if parts.job.stop_signal else refusal
    return _finish(parts, ending)


def _run_name(parts: Parts) -> str:
    """A container that is restarted carries its run on, although its run directory may be new."""
    is_entrypoint = parts.job.guardian == 1 and "KUBERNETES_SERVICE_HOST" in os.environ and not parts.options.run_dir
    return f"pod {socket.gethostname()}" if is_entrypoint else str(parts.directory.path)


def _attempts(parts: Parts) -> Ending:
    """Returns the last attempt's ending, with the code to exit with and the reason to go no further."""
    job = parts.job
    while True:
        handover = parts.resumer.prepare(parts.round + 1)
        job.wait(0)
        if job.stop_signal:
            return signal_ending(job.stop_signal.number)
        outcome = Attempt(parts, handover).run()
        aftermath = _agree_on_aftermath(parts, outcome)
        if aftermath.restart and not job.stop_signal:
            parts.tell(
                f"{aftermath.reason}{f' in {format_duration(aftermath.delay)}' if aftermath.delay >= 1 else ''}."
            )
            parts.record("restart", aftermath.reason)
            _back_off(parts, aftermath.delay)
        if job.stop_signal and (aftermath.restart or outcome.ending.kind is not EndKind.FINISHED):
            return signal_ending(job.stop_signal.number)
        if not aftermath.restart:
            failed = outcome.ending.kind in _FAILURES
            reason = aftermath.reason if failed else outcome.ending.reason
            return Ending(outcome.ending.kind, aftermath.exit_code, reason)


def _back_off(parts: Parts, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not parts.job.stop_signal:
        parts.job.wait(deadline - time.monotonic())


def _agree_on_aftermath(parts: Parts, outcome: Outcome) -> Aftermath:
    history, max_restarts = parts.history, parts.options.max_restarts
    may_restart = max_restarts and outcome.ending.kind in _FAILURES
    mine = _NodeReport(tuple(outcome.still_held), parts.resumer.newest_complete_step() if may_restart else None)

    def decide(reports: Mapping[int, _NodeReport]) -> Aftermath:
        held = [thing for report in reports.values() for thing in report.still_held]
        newest = max((report.newest_step for report in reports.values() if report.newest_step), default=None)
        aftermath = decide_restart(history.run, history.first_attempt, max_restarts, newest, held)
        if aftermath.restart and len(reports) < parts.platform.topology.nnodes:
            return Aftermath(restart=False, exit_code=EXIT_RETRY_ELSEWHERE, reason="not every node is there to restart")
        return aftermath

    topic = f"aftermath-{parts.round}"
    agreed = parts.crew.settle(topic, mine, decide, (_NodeReport, Aftermath), _AFTERMATH_PATIENCE)
    return agreed or decide({parts.platform.topology.node_rank: mine})


def _finish(parts: Parts, ending: Ending) -> int:
    history = parts.history
    history.finish(ending.kind.value, ending.exit_code)
    verdict, folder = history.verdict, history.incident_folder
    if ending.kind is EndKind.FINISHED:
        parts.record("finished", ending.reason, exit_code=ending.exit_code)
    elif ending.kind in (EndKind.SIGNALLED, EndKind.EXPIRING):
        parts.record("stopped", ending.reason, exit_code=ending.exit_code)
    else:
        parts.record("gave-up", ending.reason, verdict, folder, exit_code=ending.exit_code)
        _say_last_words(parts, ending)
    parts.directory.writer.flush(2)  # a requeue ends us at once
    exit_code = parts.platform.finish(history.run, verdict, ending.exit_code)
    if exit_code != ending.exit_code:
        history.finish(ending.kind.value, exit_code)
    return exit_code


def _say_last_words(parts: Parts, ending: Ending) -> None:
    """The launcher's own complaints about the stop have pushed the verdict off the screen."""
    verdict, folder = parts.history.verdict, parts.history.incident_folder
    if ending.kind is EndKind.REFUSED or verdict is None or folder is None:
        parts.say(ending.reason)
    elif ending.kind is not EndKind.CRASHED:
        parts.tell(f"exit {ending.exit_code}: {ending.reason}. {verdict.summary} See {shown_path(folder)}/report.txt")
    elif parts.options.max_restarts or ending.exit_code == EXIT_RETRY_ELSEWHERE:
        parts.tell(f"exit {ending.exit_code}: {ending.reason}. {verdict.first_error or verdict.summary}")
