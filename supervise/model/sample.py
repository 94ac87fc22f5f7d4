"""One tick's view of a job: all that the judge ever sees. None is a reading that could not be taken."""

from supervise.model.collectives import Records
from supervise.model.decision import Ending
from supervise.model.gpus import GpuReading
from supervise.model.record import Record


class Work(Record, frozen=True):
    """The busiest of some processes since the sample before. Telemetry and log text are left out."""

    cpu: float | None = None  # cores
    data: float | None = None  # bytes a second
    counts: int = 0  # lines that count something up
    side_counts: int = 0  # the same from a side thread, which may be a monitor's


class Look(Record, frozen=True):
    """What a rank's stacks and records showed. Taken only while the job stalls, and dropped when it moves."""

    waiting: bool  # for its peers
    in_collective: bool = False  # blocked in a collective call: not point-to-point, not a rendezvous
    in_debugger: bool = False
    still_for: float = 0.0  # seconds between the first and the last look that found it in this place
    records: Records | None = None  # the unfinished collectives, and the newest of each group
    records_still_for: float = 0.0
    blocked: bool = False  # its stack shows that it cannot go on by itself
    free_thread: bool = False  # another of its threads could still issue a collective
    awaits_threads: bool = False  # its main thread has handed work to others
    open_collectives: tuple[tuple[str, int], ...] = ()  # each group's oldest, with the group's size
    timeout: float | None = None  # of the call that it waits in
    timeout_in: float | None = None  # at the most, as of the last look


class RankSample(Record, frozen=True):
    rank: int
    pid: int
    host: str = ""
    state: str = "S"  # as ps shows it
    gone: bool = False
    joined: bool | None = None  # a process group
    step: int | None = None
    collectives: int | None = None  # its counters, summed over its groups
    own: Work = Work()
    children: Work = Work()
    look: Look | None = None
    leaving: bool = False  # its interpreter is shutting down
    in_driver: bool = False  # the kernel shows it asleep in the GPU driver


class StopSignal(Record, frozen=True):
    """One that supervise got, and has passed on."""

    number: int
    patience: float  # seconds without a sign of life after which the job is stopped


class Sample(Record, frozen=True):
    time: float  # monotonic seconds on the node that took it
    attempt: int = 0
    generation: int = 0  # rises when the launcher restarts its ranks
    ranks: tuple[RankSample, ...] = ()
    world_size: int | None = None
    others: Work = Work()  # launchers, wrappers, daemons
    gpus: tuple[GpuReading, ...] = ()
    step: int | None = None  # the training step, for people
    # Each of the next three changes when the job moves; its value means nothing.
    advances: int = 0  # of step counters and progress bars
    output: int = 0  # new lines, other than keep-alives and redraws
    user_signal: int | None = None  # None unless the user gave a signal of their own
    collective_timeout: float | None = None  # the longest of the job's own, in seconds
    shortest_timeout: float | None = None
    blind: bool = False  # part of the job could not be seen: this interval counts towards no hang
    suspended: bool = False
    snoozed: bool = False
    dump_requested: bool = False
    ending: Ending | None = None  # this node's own reason to end the attempt
    training: bool = False  # a training loop's counter has risen, though it may give no step
    output_blocked: bool = False  # the job waits for the reader of its output
    stop_signal: StopSignal | None = None


class Sighting(Record, frozen=True):
    """A step counter or progress bar in the job's output."""

    count: int
    total: int | None = None
    label: str = ""  # what tells this counter from the job's others: "step", "Epoch 3"
    bar: bool = False
