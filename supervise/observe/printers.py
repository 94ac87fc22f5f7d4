"""Tells who printed a rank's lines, from the bytes that the kernel counts for each thread."""

import time
from collections.abc import Collection
from enum import Enum

from supervise.system.procfs import bytes_written

_LAG = 2.0  # from a write to its batch, also by way of a filter such as tee


class Printer(Enum):
    """Who in a rank wrote some output."""

    MAIN_THREAD = "main thread"  # also where it cannot be told
    SIDE_THREAD = "side thread"
    OTHER_PROCESS = "other process"


class Printers:
    """Remembers each rank's byte counts between two pieces of output."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, bool], tuple[int, float]] = {}  # bytes written, and when they were seen to rise

    def of(self, pids: Collection[int]) -> Printer:
        """Who printed what has just come from these ranks."""
        main = {pid: bytes_written(pid, thread=pid) for pid in pids}
        rest = {pid: (bytes_written(pid) or 0) - (written or 0) for pid, written in main.items()}
        by_main = [self._wrote_lately((pid, True), written) for pid, written in main.items()]
        by_rest = [self._wrote_lately((pid, False), written) for pid, written in rest.items()]
        if any(by_main) or not pids:
            return Printer.MAIN_THREAD
        return Printer.SIDE_THREAD if any(by_rest) else Printer.OTHER_PROCESS

    def _wrote_lately(self, key: tuple[int, bool], written: int | None) -> bool:
        if written is None:
            return True
        if key not in self._seen or written > self._seen[key][0]:
            self._seen[key] = written, time.monotonic()
        return time.monotonic() - self._seen[key][1] < _LAG
