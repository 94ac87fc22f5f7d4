"""The limits that the judge works to, in seconds."""

from supervise.model.record import Record


class Policy(Record, frozen=True):
    """The options that bear on hangs. Journals leave out a value that equals its default here."""

    dump_after: float = 30.0
    timeout: float | None = None  # None: auto
    busy_timeout: float | None = None  # None: the user gave none
    startup_timeout: float = 1200.0
    stop_on_hang: bool = True
