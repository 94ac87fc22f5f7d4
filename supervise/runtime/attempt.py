"""One attempt, from top to bottom: launch, watch, capture, stop."""

import functools
import os
import signal
import time
from typing import NamedTuple

from msgspec.structs import replace

from supervise.capture import nccl
from supervise.cluster.intervals import TICK
from supervise.errors import SuperviseError
from supervise.judge.life import is_in_debugger
from supervise.model.decision import Action, Decision, Ending, EndKind, signal_ending
from supervise.model.sample import Sample
from supervise.observe.environment import job_environment
from supervise.observe.job import Observer
from supervise.observe.reach import out_of_reach
from supervise.parse.nsys import find_nsys
from supervise.resume.resumer import Handover
from supervise.runtime.incident import Investigator, recorder_folder
from supervise.runtime.leftovers import Leftovers
from supervise.runtime.parts import Parts
from supervise.runtime.profiles import Profiles
from supervise.runtime.stall_sampler import Lookout
from supervise.runtime.stop import Stop
from supervise.runtime.wind_down import WindDown
from supervise.system.beat import next_sample
from supervise.system.wire import Signalled

_QUICK_TICK = 0.2  # while a resume is unconfirmed, or the job is ending
_INCIDENTS = (EndKind.HUNG, EndKind.CRASHED, EndKind.NODE_LOST)


class Outcome(NamedTuple):
    ending: Ending
    still_held: list[str]  # processes and GPU memory that would not go


class Attempt:
    def __init__(self, parts: Parts, handover: Handover) -> None:
        parts.history.begin_attempt(handover.checkpoint, handover.refused)
        self._parts = parts
        self._handover = handover
        self._number = parts.history.run.attempts[-1].number
        job, log = parts.job, functools.partial(parts.directory.log, self._number)
        if job.observer:
            job.observer.probes.close()
        self._observer = job.observer = Observer(parts.options, self._number, job.guardian, job.address, log)
        self._lookout = Lookout(parts.options.policy, self._observer)
        self._investigator = Investigator(parts, self._observer, self._lookout)
        self._sample = Sample(time.monotonic())
        self._ending: Ending | None = None  # this node's own
        self._profiles = Profiles(parts)
        self._wind_down = WindDown(parts, self._observer, self._profiles)
        self._leftovers = Leftovers(self._observer.roster, job.guardian, parts.say)
        self._warnings: set[str] = set()
        job.is_theirs = self._is_no_stop

    def run(self) -> Outcome:
        self._launch()
        decision = self._watch()
        ending = decision.ending
        assert ending is not None
        stop = Stop(self._parts, self._observer, ending, self._profiles, self._wind_down)
        if ending.kind in _INCIDENTS:
            self._investigator.open_incident(self._sample, decision)
        still_held = stop.carry_out(self._investigator.captures)
        self._investigator.close_incident(ending, self._profiles.reports)
        self._parts.resumer.end_attempt(ending, self._observer.take_notes(), self._observer.probes.has_reported)
        self._parts.history.end_attempt(ending)
        return Outcome(ending, still_held)

    def _launch(self) -> None:
        parts = self._parts
        command = (*parts.platform.command, *self._handover.arguments)
        environment = job_environment(os.environ, parts.options, parts.directory.path, self._number, parts.job.address)
        environment |= nccl.recorder_environment(environment, recorder_folder(parts))
        environment |= parts.platform.environment | self._handover.environment
        parts.gpus.begin_attempt()
        # In a session of its own nsys is spared Ctrl-C, and can be asked for its report first.
        own_session = find_nsys(command) is not None
        parts.job.launch(command, environment, own_session, parts.platform.ignored_signals)
        parts.directory.event("launched", attempt=self._number, pid=parts.job.top and parts.job.top.pid)

    def _watch(self) -> Decision:
        parts = self._parts
        while True:
            self._wait_for_tick()
            self._sample = self._take_sample()
            whole, decision = parts.crew.confer(self._sample)
            parts.directory.journal(whole)
            parts.history.note_tick(whole, decision, parts.resumer.checkpoint, parts.resumer.resumed_at)
            parts.outlets.publish(parts.history.run, whole, decision)
            match decision.action:
                case Action.END if self._may_stop(decision):
                    return decision
                case Action.WARN:
                    self._investigator.warn(decision)
                case Action.DUMP:
                    self._investigator.dump(self._sample, decision)
                case Action.REPORT:
                    self._investigator.open_incident(self._sample, decision)

    def _may_stop(self, decision: Decision) -> bool:
        """Another node's job may have left on a signal while this one's still saves, or has yet to be told."""
        wind_down = self._wind_down
        if decision.ending is None or decision.ending.kind is not EndKind.SIGNALLED:
            return True
        if wind_down.signal is None:
            wind_down.pass_on(signal.SIGTERM)
        return self._parts.platform.topology.nnodes == 1 or wind_down.job_has_left or wind_down.lifeless

    def _wait_for_tick(self) -> None:
        """Cut short by anything that ends the attempt."""
        job, resumer = self._parts.job, self._parts.resumer
        just_exited = job.exit_code is not None and not self._leftovers.lasting
        soon = self._ending or just_exited
        deadline = time.monotonic() + _QUICK_TICK if soon else next_sample(self._sample.time, TICK)
        before = self._ending, job.exit_code, job.stop_signal, job.hurried
        while True:
            self._wind_down.pass_signals_on()
            self._ending = self._ending or self._urgent_ending()
            if (left := deadline - time.monotonic()) <= 0 or (
                self._ending,
                job.exit_code,
                job.stop_signal,
                job.hurried,
            ) != before:
                return
            unconfirmed = resumer.checkpoint and resumer.resumed_at is None
            job.wait(min(left, _QUICK_TICK) if unconfirmed else left)

    def _urgent_ending(self) -> Ending | None:
        parts, observer = self._parts, self._observer
        sightings, notes = observer.output.take_sightings(), observer.take_notes()
        ending = parts.job.failure or parts.resumer.check(sightings, notes, parts.history.previous_attempt)
        try:
            for pid, question in () if ending else observer.probes.take_questions():
                observer.probes.answer(pid, question, parts.resumer.answer(question))
        except SuperviseError as refusal:  # the probe holds the job until it has been stopped
            return Ending(EndKind.REFUSED, refusal.exit_code, str(refusal))
        return ending

    def _take_sample(self) -> Sample:
        parts = self._parts
        sample = self._observer.sample(self._lookout.stalled)
        processes = self._observer.roster.processes
        self._profiles.note(processes)
        sample = replace(sample, gpus=parts.gpus.read(processes).gpus)
        if told := self._wind_down.signal:  # it outranks a wait for the other nodes to finish
            self._ending = signal_ending(told.number) if self._wind_down.job_has_left else None
        else:
            self._ending = (
                self._ending
                or parts.platform.poll(processes, lambda: parts.resumer.saving(processes))
                or self._ending_by_exit(sample)
            )
        snoozed, dump_requested = parts.outlets.snoozed, parts.outlets.take_dump_request()
        sample = replace(sample, ending=self._ending, snoozed=snoozed, dump_requested=dump_requested)
        if parts.job.take_output_blocked():
            sample = replace(sample, output_blocked=True)
        if parts.job.exit_code == 0 and not (self._ending or told or self._leftovers.training):
            sample = replace(sample, blind=True)
        self._miss_the_probe(sample)
        self._investigator.note(sample)
        return self._wind_down.follow(self._lookout.add_looks(self._blind_if_out_of_reach(sample)))

    def _miss_the_probe(self, sample: Sample) -> None:
        met = sample.training or sample.step is not None
        if sample.training and not self._observer.probes.has_reported:
            self._ending = self._ending or self._parts.resumer.miss_the_probe()
        unprobed = met and any(rank.joined for rank in sample.ranks) and not self._observer.probes.peers
        if unprobed and not self._parts.options.no_probe:
            self._warn_once(
                "the probe is not in the ranks, so collectives are not watched. A script may have replaced PYTHONPATH"
                " (write PYTHONPATH=dir:$PYTHONPATH), or Python runs with -I, -E or -S"
            )

    def _warn_once(self, problem: str) -> None:
        if problem not in self._warnings:
            self._warnings.add(problem)
            self._parts.say(f"{problem}.")
            self._parts.record("warning", problem)

    def _blind_if_out_of_reach(self, sample: Sample) -> Sample:
        parts = self._parts
        if parts.options.nnodes == 1:  # the user wants this node judged by itself
            return sample
        problem = out_of_reach(self._observer.roster, sample, parts.platform.topology.nnodes > 1)
        if problem:
            self._warn_once(f"no hang will be stopped: {problem}. With --nnodes 1 it is judged by what shows here")
        return replace(sample, blind=True) if problem else sample

    def _ending_by_exit(self, sample: Sample) -> Ending | None:
        code = self._parts.job.exit_code
        if code is None:
            return None
        if code:
            return Ending(EndKind.CRASHED, code, f"the job exited with code {code}")
        return None if self._leftovers.at_work(sample) else Ending(EndKind.FINISHED, 0, "the job finished")

    def _is_no_stop(self, received: Signalled) -> bool:
        in_debugger = received.number == signal.SIGINT and any(map(is_in_debugger, self._sample.ranks))
        if received.reached_job and in_debugger:  # Ctrl-C at a debugger's prompt
            return True
        return self._parts.platform.on_signal(received.number, self._observer.roster.processes)
