"""How the runtime asks the job's supervisors, however many there are, for one answer."""

from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

from supervise.judge.stall import Watch, judge
from supervise.model.capture import Capture
from supervise.model.decision import Decision, Ending
from supervise.model.policy import Policy
from supervise.model.sample import Sample
from supervise.model.verdict import Verdict

Mine = TypeVar("Mine")
Answer = TypeVar("Answer")


class Crew(Protocol):
    def confer(self, sample: Sample) -> tuple[Sample, Decision]:
        """Called every tick; never blocks. Returns the whole job's sample on node 0 (else this node's), and what to do.

        Every node gets each decision other than WATCH once, in order.
        """

    def settle(
        self,
        topic: str,
        mine: Mine,
        decide: Callable[[Mapping[int, Mine]], Answer],
        types: tuple[type[Mine], type[Answer]],
        within: float,
    ) -> Answer | None:
        """Node 0 calls `decide` on what each node brought in time, and all get its answer. None if none came."""

    def pool(
        self, topic: str, capture: Capture, conclude: Callable[[list[Capture]], Verdict]
    ) -> tuple[list[Capture], Verdict]:
        """One verdict from every node's capture, and the captures to keep: on node 0, other nodes' too."""

    def interrupt(self, ending: Ending) -> None:
        """A stop signal came: end any wait, and tell the other nodes. Safe in a signal handler or another thread."""

    def close(self) -> None: ...


class Alone:
    """The crew of a job on one node."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._watch = Watch()

    def confer(self, sample: Sample) -> tuple[Sample, Decision]:
        self._watch, decision = judge(self._watch, sample, self._policy)
        return sample, decision

    def settle(
        self,
        topic: str,
        mine: Mine,
        decide: Callable[[Mapping[int, Mine]], Answer],
        types: tuple[type[Mine], type[Answer]],
        within: float,
    ) -> Answer | None:
        return decide({0: mine})

    def pool(
        self, topic: str, capture: Capture, conclude: Callable[[list[Capture]], Verdict]
    ) -> tuple[list[Capture], Verdict]:
        return [capture], conclude([capture])

    def interrupt(self, ending: Ending) -> None:
        pass

    def close(self) -> None:
        pass
