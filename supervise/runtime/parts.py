"""The parts that last for a whole run."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from supervise.cluster.coordinator import Crew
from supervise.config import Options
from supervise.gpu.watch import GpuWatch
from supervise.model.verdict import Verdict
from supervise.monitor.status import Outlets
from supervise.platforms.base import Platform
from supervise.resume.resumer import Resumer
from supervise.rundir.directory import RunDirectory
from supervise.runtime.history import History
from supervise.runtime.job import Job


@dataclass(frozen=True)
class Parts:
    options: Options
    job: Job
    platform: Platform
    crew: Crew
    directory: RunDirectory
    history: History
    outlets: Outlets
    gpus: GpuWatch
    resumer: Resumer
    say: Callable[[str], None]

    @property
    def round(self) -> int:
        """The present attempt, counted alike on every node: their run directories may number it differently."""
        return self.history.next_attempt - 1 - self.history.first_attempt

    def tell(self, text: str) -> None:
        """Say what holds for the whole job: once, where all nodes' consoles end up in one file."""
        if self.platform.topology.node_rank == 0 or not self.platform.merges_output:
            self.say(text)

    def record(
        self, kind: str, reason: str, verdict: Verdict | None = None, folder: Path | None = None, **fields: Any
    ) -> None:
        """Into the event log, and out to whoever listens."""
        if verdict and folder:
            fields |= {"folder": folder.name, "cause": verdict.cause.value, "culprit_ranks": verdict.culprit_ranks}
        self.directory.event(kind, attempt=max(self.history.next_attempt - 1, 0), reason=reason, **fields)
        self.outlets.announce(kind, self.history.run, verdict, folder, reason)


def shown_path(path: Path) -> str:
    """Short, where it is below the working directory."""
    try:
        return str(path.relative_to(Path.cwd()))
    except (ValueError, OSError):
        return str(path)
