"""Call stacks, whichever tool took them."""

from supervise.model.record import Record


class Frame(Record, frozen=True):
    """One call in a stack."""

    function: str
    file: str = ""  # a source file, or the library of a native frame
    line: int = 0
    variables: tuple[str, ...] = ()  # "name = value"; only with --locals


class Thread(Record, frozen=True):
    """One thread's stack."""

    frames: tuple[Frame, ...]  # innermost first
    name: str = ""
    id: int = 0  # the kernel's thread id where known: the pid for a main thread
    active: bool | None = None
    holds_gil: bool = False


Snapshot = tuple[Thread, ...]
"""Every thread of one process at one moment."""
