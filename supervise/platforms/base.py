"""What the runtime asks of the place it runs in. As it stands, a plain machine: nothing to do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from supervise.model.capture import Process
from supervise.model.decision import Ending
from supervise.model.run import Run
from supervise.model.topology import Topology
from supervise.model.verdict import Verdict


@dataclass
class Platform:
    """A plain machine. A scheduler's class overrides what it needs."""

    topology: Topology
    command: tuple[str, ...]  # with its placeholders filled
    environment: dict[str, str] = field(default_factory=dict)  # added to the job's
    run_dir: str | None = None  # a default that is the same after a requeue
    stop_budget: float | None = None  # seconds from the platform's SIGTERM to its SIGKILL
    secret: str | None = field(default=None, repr=False)  # stands in for a missing SUPERVISE_SECRET
    ignored_signals: tuple[int, ...] = ()  # the job starts with these ignored; a handler of its own still works
    merges_output: bool = False  # all nodes' consoles end up in one file

    def on_signal(self, number: int, processes: Sequence[Process]) -> bool:
        """True if the signal was the platform's, and is dealt with. Never blocks."""
        return False

    def poll(self, processes: Sequence[Process], saving: Callable[[], bool]) -> Ending | None:
        """The platform's reason to end the attempt now. Called every tick; never blocks."""
        return None

    def finish(self, run: Run, verdict: Verdict | None, exit_code: int) -> int:
        """Called once the job is gone. Returns the exit code to leave with."""
        return exit_code
