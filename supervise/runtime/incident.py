"""Dumps and incidents: capture, agree on a verdict, keep it, and tell the user."""

import gc
import shlex
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from supervise.capture import nccl, nsys
from supervise.judge.life import is_waiting
from supervise.judge.wait_state import lately
from supervise.model.capture import Capture, LogText, Process, ProcessCapture, Role, Trigger
from supervise.model.collectives import Records
from supervise.model.decision import Action, Decision, Ending, EndKind
from supervise.model.durations import format_duration
from supervise.model.sample import RankSample, Sample
from supervise.model.verdict import Cause, Verdict
from supervise.observe.job import Observer
from supervise.parse.masking import mask_record
from supervise.runtime.parts import Parts, shown_path
from supervise.runtime.stall_sampler import Lookout
from supervise.system.deadline import call_within
from supervise.system.linux import return_free_heap

_FILES_BUDGET, _DIAGNOSIS_BUDGET = 3.0, 60.0
# A job's own timeout ends a stall with some last collectives, so a dump outlasts its stall by this long.
_DUMP_OUTLASTS = 60.0

Result = TypeVar("Result")


def recorder_folder(parts: Parts) -> Path:
    return parts.directory.path / f"attempt-{parts.history.next_attempt - 1}"


class Investigator:
    """Nothing that fails in here holds up the watching or the stop."""

    def __init__(self, parts: Parts, observer: Observer, lookout: Lookout) -> None:
        self.captures: list[Capture] = []  # of the incident
        self._parts = parts
        self._observer = observer
        self._lookout = lookout
        self._began = time.monotonic()
        self._dump: tuple[Capture, Sample] | None = None  # of the present stall
        self._stall_seen_at = 0.0

    def note(self, sample: Sample) -> None:
        if self._dump is None:
            return
        before = self._dump[1]
        if self._lookout.sights:
            self._stall_seen_at = sample.time
        stepped = (sample.advances, sample.generation) != (before.advances, before.generation)
        if stepped or sample.time - self._stall_seen_at > _DUMP_OUTLASTS:
            self._dump = None
            # What a dump has freed stays resident, pinned by Python's free lists and by holes in the heap.
            gc.collect()
            return_free_heap()

    def dump(self, sample: Sample, decision: Decision) -> None:
        parts = self._parts
        capture = self._capture(Trigger.EARLY if decision.stalled_for else Trigger.REQUEST, sample, decision)
        if decision.stalled_for:
            self._dump, self._stall_seen_at = (capture, sample), sample.time
        captures, verdict = self._conclude(capture, decision)
        folder = parts.directory.keep("dump", captures, verdict)
        parts.tell(f"{decision.reason}.{_suspicion(verdict)}{self._outlook(decision)} Stacks: {shown_path(folder)}")
        parts.record("dump", decision.reason, verdict, folder, stop_in=decision.stop_in)

    def open_incident(self, sample: Sample, decision: Decision) -> None:
        parts = self._parts
        crashed = decision.ending is not None and decision.ending.kind is EndKind.CRASHED
        capture = self._capture(Trigger.CRASH if crashed else Trigger.HANG, sample, decision)
        if crashed and self._dump:
            capture = replace(capture, earlier=self._dump[0])
        self.captures, verdict = self._conclude(capture, decision)
        folder = parts.directory.keep("incident", self.captures, verdict)
        parts.history.add_incident(folder, verdict)
        parts.record("incident", decision.reason, verdict, folder)
        if not crashed:
            left_running = " The job is left running (--on-hang report)." * (decision.action is Action.REPORT)
            heading = "NODE LOST" if verdict.cause is Cause.NODE_LOST else "HANG"
            self._tell(f"{heading}: {decision.reason}.{left_running}\n    ", verdict, folder)

    def close_incident(self, ending: Ending, profiles: Sequence[str]) -> None:
        """A crash is told last, below the noise of its victims."""
        history = self._parts.history
        if history.verdict and history.incident_folder and self.captures:
            if profiles:
                self._parts.directory.add_profiles(history.incident_folder, history.verdict, profiles)
            if ending.kind is EndKind.CRASHED:
                self._tell("CRASH: ", history.verdict, history.incident_folder)

    def _tell(self, heading: str, verdict: Verdict, folder: Path) -> None:
        from supervise.diagnose.text import render_brief

        lines = render_brief(verdict)
        lines.insert(len(lines) - bool(verdict.first_error), f"    Evidence: {shown_path(folder)}")
        say = self._parts.say if verdict.cause is Cause.NODE_LOST else self._parts.tell  # node 0 may be the lost one
        say(heading + "\n".join(lines))

    def warn(self, decision: Decision) -> None:
        self._parts.tell(f"{decision.reason}.{self._outlook(decision)}")
        self._parts.record("warning", decision.reason, stop_in=decision.stop_in)

    def _outlook(self, decision: Decision) -> str:
        if decision.stop_in is None:
            return f" No stop is planned: {decision.outlook}." if decision.outlook else ""
        when = time.strftime("%H:%M:%S", time.localtime(time.time() + decision.stop_in))
        ways = decision.outlook
        if ways.startswith("--"):  # a snooze does not hold off the job's own timeout
            ways += f", or once: supervise snooze 30m {shlex.quote(shown_path(self._parts.directory.path))}"
        return f" Stopping at {when}, in {format_duration(round(decision.stop_in))}, unless it moves (see {ways})."

    def _conclude(self, capture: Capture, decision: Decision) -> tuple[list[Capture], Verdict]:
        # Masked here: node 0 does not know this node's secrets, and a line that a rule cuts may match no pattern.
        return self._parts.crew.pool(f"verdict-{self._parts.round}-{decision.number}", mask_record(capture), _diagnose)

    def _capture(self, trigger: Trigger, sample: Sample, decision: Decision) -> Capture:
        parts, observer = self._parts, self._observer
        parts.job.flush()
        bare = Capture(
            trigger,
            observer.host,
            parts.platform.topology.node_rank,
            decision.reason,
            decision.proof,
            parts.history.run.command,
            sample.world_size,
            sample.step,
            decision.stalled_for,
            parts.job.exit_code,
            logs=tuple(observer.output.tails()),
            lost_hosts=decision.ending.hosts if decision.ending else (),
            finished_ranks=observer.finished_ranks(),
        )
        try:
            return self._fill(bare, sample, decision)
        except Exception as error:  # evidence is worth less than the stop that follows it
            return replace(bare, missing=(f"stacks and records: the capture failed ({error!r})",))

    def _fill(self, bare: Capture, sample: Sample, decision: Decision) -> Capture:
        from supervise.capture.kernel import kernel_messages
        from supervise.capture.processes import Plan, capture_processes

        parts, roster = self._parts, self._observer.roster
        options, known = parts.options, self._known_processes(sample, decision.stalled_for)
        everyone = [capture.process for capture in known]
        stopping = decision.action is Action.END and bare.trigger is Trigger.HANG
        spared = nsys.under_nsys(everyone) and not options.pause_under_nsys
        plan = Plan(
            pythons={process.pid for process in everyone if roster.is_python(process)},
            may_pause=stopping and not spared,
            variables=options.locals,
            probes=None if options.no_probe else self._observer.probes,
            still=[process.pid for process in everyone] if decision.action is Action.END else self._lookout.still,
            seen=self._lookout.still,
            hurried=stopping,
        )
        gpus = parts.gpus.read_fresh(roster.processes)
        processes, missing = capture_processes(known, plan)
        if stopping and spared:
            missing.append("native stacks: they pause a rank, which is avoided under nsys; see --pause-under-nsys")
        missing += roster.cast.doubts

        nothing: tuple[dict[int, Records], list[LogText]] = {}, []
        folder, pids = recorder_folder(parts), [process.pid for process in everyone]
        dumped, logs = _or_missing(lambda: nccl.collect(everyone, folder), nothing, "NCCL's files", missing)
        kernel = _or_missing(lambda: kernel_messages(self._began, gpus.gpus, pids), None, "kernel messages", missing)
        for index, capture in enumerate(processes):
            if capture.process.role is Role.RANK and not capture.records and capture.process.rank in dumped:
                processes[index] = replace(capture, records=dumped[capture.process.rank])
        logs = [*bare.logs, *logs, *filter(None, [kernel])]
        return replace(bare, processes=tuple(processes), gpus=gpus, logs=tuple(logs), missing=tuple(missing))

    def _known_processes(self, sample: Sample, stalled: float) -> list[ProcessCapture]:
        """With what the watching has already shown of each."""
        roster, since = self._observer.roster, sample.time - lately(stalled)
        ranks = {rank.pid: rank for rank in sample.ranks}
        return [self._known(one, ranks.get(one.pid), since) for one in (*roster.processes, *roster.gone.values())]

    def _known(self, process: Process, rank: RankSample | None, since: float) -> ProcessCapture:
        effort = self._observer.efforts.get(process.pid)
        cpu = effort.own.cpu if effort else None
        if rank is None:
            return ProcessCapture(process, cpu=cpu)
        parting = rank.look.records if rank.gone and rank.look else None
        return ProcessCapture(
            process,
            cpu=cpu,
            gone=rank.gone,
            joined=rank.joined,
            waiting=is_waiting(rank) if rank.look and not rank.gone else None,
            step=rank.step,
            moving_groups=self._observer.probes.groups_counted_since(process.pid, since),
            final_counts={entry.group: entry.sequence for entry in parting.collectives} if parting else {},
        )


def _or_missing(call: Callable[[], Result], otherwise: Result, what: str, missing: list[str]) -> Result:
    try:
        return call_within(_FILES_BUDGET, call)
    except OSError as error:
        missing.append(f"{what}: {error}")
        return otherwise


def _diagnose(captures: list[Capture]) -> Verdict:
    try:
        from supervise.diagnose.verdict import diagnose_captures

        return call_within(_DIAGNOSIS_BUDGET, lambda: diagnose_captures(captures))
    except Exception as error:  # the job must still be stopped
        return Verdict(
            cause=Cause.UNKNOWN,
            summary="The evidence was captured, but supervise failed to read it.",
            missing=(f"a diagnosis: {error!r}",),
            next_steps=("Read the stacks in this folder, and report the failure with supervise report --bundle.",),
        )


def _suspicion(verdict: Verdict) -> str:
    ranks = verdict.culprit_ranks
    if not ranks:
        return ""
    named = ", ".join(map(str, ranks[:8])) + " and more" * (len(ranks) > 8)
    return f" Suspect: rank{'s' * (len(ranks) > 1)} {named}{f', at {verdict.where}' if verdict.where else ''}."
