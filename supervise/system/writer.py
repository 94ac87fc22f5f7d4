"""Writing to a reader who may be slow, stalled or gone."""

import os
import queue
import select
import threading
import time
from collections.abc import Callable

_PIECE_BYTES = 1 << 16


class BoundedWriter:
    """Never blocks its caller: past `limit` bytes of backlog it takes only what is essential.

    It blocks on a thread of its own, because making an inherited descriptor non-blocking would change it for the
    shell too.
    """

    def __init__(self, descriptor: int, limit: int) -> None:
        self._descriptor = descriptor
        self._limit = limit
        self._queue: queue.SimpleQueue[bytes | Callable[[], None]] = queue.SimpleQueue()
        self._accepting = threading.Lock()
        self._accepted = 0
        self._done = 0
        self._moved_at = time.monotonic()
        self.error: OSError | None = None
        threading.Thread(target=self._drain, daemon=True).start()

    @property
    def backlog(self) -> int:
        return self._accepted - self._done

    @property
    def stalled_for(self) -> float:
        return time.monotonic() - self._moved_at if self.backlog else 0.0

    def write(self, data: bytes, essential: bool = False) -> bool:
        if self.backlog > self._limit and not essential:
            return False
        with self._accepting:
            if not self.backlog:
                self._moved_at = time.monotonic()
            self._accepted += len(data)
        self._queue.put(data)
        return True

    def then(self, call: Callable[[], None]) -> None:
        """Call it on the writer's thread, once all before it has been written."""
        self._queue.put(call)

    def _drain(self) -> None:
        pieces: list[bytes] = []
        while True:
            item = self._queue.get()
            if isinstance(item, bytes):
                pieces.append(item)
                if not self._queue.empty() and len(pieces) < 256 and len(item) < 4096:
                    continue
            self._write_all(memoryview(b"".join(pieces)))
            pieces = []
            if not isinstance(item, bytes):
                item()

    def _write_all(self, data: memoryview) -> None:
        while data:
            try:
                written = os.write(self._descriptor, data[:_PIECE_BYTES])
            except BlockingIOError:  # whoever shares the descriptor made it non-blocking
                select.select((), (self._descriptor,), ())
                continue
            except OSError as error:  # the next write is tried again: a full disk can empty
                self.error, written = error, len(data)
            data = data[written:]
            self._done += written
            self._moved_at = time.monotonic()
