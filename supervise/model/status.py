"""What a supervisor leaves in its run directory for other processes. Times are seconds since the epoch."""

import msgspec

from supervise.model.policy import Policy
from supervise.model.record import Record

PHASES = ("starting", "running", "stalled", "hung", "suspended", "stopping", "restarting")


class RankStatus(msgspec.Struct, frozen=True, gc=False):
    """A row of `supervise status`."""

    rank: int
    host: str
    pid: int
    state: str  # "running", "starting", "waiting", "busy", "idle", "debugger", "stopped", "exited", "unknown"
    step: int | None
    since_progress: float | None  # seconds since its own step or collective count changed
    collectives: int | None
    cpu: float | None  # cores, with its busiest child's
    gpus: tuple[int, ...] = ()
    gpu_utilisation: int | None = None  # percent
    gpu_watts: float | None = None
    gpu_memory: int | None = None  # bytes


class Status(msgspec.Struct, frozen=True, kw_only=True):
    """status.json."""

    schema: int = 1
    host: str = ""
    written: float = 0.0
    closed: bool = False  # the supervisor left in good order
    sampled: float | None = None
    attempt: int = 0
    phase: str = "starting"  # one of PHASES
    reason: str = ""
    step: int | None = None
    stalled_for: float = 0.0
    stop_in: float | None = None
    snoozed_for: float = 0.0
    ranks: tuple[RankStatus, ...] = ()


class Point(Record, frozen=True):
    """A line of series.jsonl: the whole job at one moment, for the plots."""

    schema: int
    time: float
    attempt: int
    step: int | None = None
    utilisation: float | None = None  # percent, the mean over the GPUs
    watts: float | None = None  # the mean over the GPUs


class JournalHeader(msgspec.Struct, frozen=True):
    """The first line of each gzip member of the journal; the others are Samples."""

    schema: int
    policy: Policy
    clock: float  # added to a sample's time, gives seconds since the epoch
