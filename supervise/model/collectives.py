"""What torch's Flight Recorder knows of one rank."""

from supervise.model.record import Record
from supervise.model.stacks import Frame


class Collective(Record, frozen=True):
    """One entry of the Flight Recorder."""

    backend: str  # "nccl" or "gloo"; one group name can have a sequence for each
    group: str  # the group's name, the same on every rank
    sequence: int  # collective_seq_id: the only number that compares across ranks
    operation: str  # without the backend: "all_reduce"
    finished: bool
    input_sizes: tuple[tuple[int, ...], ...] = ()
    output_sizes: tuple[tuple[int, ...], ...] = ()
    dtypes: tuple[str, ...] = ()
    point_to_point: bool = False
    timeout_seconds: float | None = None
    frames: tuple[Frame, ...] = ()  # where it was issued, innermost first


class FlightRecord(Record, frozen=True):
    """One rank's entries, and its groups."""

    collectives: tuple[Collective, ...] = ()  # oldest first
    members: dict[str, tuple[int, ...]] = {}  # group name -> global ranks, where known
