"""One attempt of a job that has been launched: watch, capture, stop."""

from collections.abc import Callable
from typing import NamedTuple

from supervise import log
from supervise.cluster.coordinator import Coordinator
from supervise.model.decision import FAILURES, Action, Decision, Ending
from supervise.model.sample import Sample
from supervise.runtime.incident import IncidentRecorder
from supervise.runtime.sampler import Sampler
from supervise.runtime.stop import Stop
from supervise.runtime.wind_down import WindDown


class AttemptResult(NamedTuple):
    """How an attempt ended."""

    ending: Ending
    still_held: list[str]  # processes and GPU memory that would not go


class Attempt(NamedTuple):
    """Acts on the judge's decisions until one ends the job. Evidence comes before any signal."""

    sampler: Sampler
    coordinator: Coordinator
    publish: Callable[[Sample, Decision], None]
    incidents: IncidentRecorder
    wind_down: WindDown
    stop: Stop

    def run(self) -> AttemptResult:
        sample, decision = self._watch()
        ending = decision.ending
        assert ending is not None
        self.stop.announce(ending)
        if ending.kind in FAILURES:
            self.incidents.open_incident(sample, decision)
        still_held = self.stop.carry_out(ending, self.incidents.captures)
        self.incidents.close_incident(ending, self.stop.profiles.reports)
        return AttemptResult(ending, still_held)

    def _watch(self) -> tuple[Sample, Decision]:
        while True:
            sample = self.sampler.next_sample()
            self.incidents.note(sample)
            whole, decision = self.coordinator.decide(sample)
            self.publish(whole, decision)
            if decision.action is not Action.WATCH:
                log.debug("decision", action=decision.action.value, reason=decision.reason, stop_in=decision.stop_in)
            match decision.action:
                case Action.END if self.wind_down.may_stop(decision.ending):
                    return sample, decision
                case Action.WARN:
                    self.incidents.warn(decision)
                case Action.DUMP:
                    self.incidents.dump(sample, decision)
                case Action.REPORT:
                    self.incidents.open_incident(sample, decision)
