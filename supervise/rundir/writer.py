"""The one thread that touches the run directory. Whoever hands it work never waits, and never sees an error."""

import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from supervise import log
from supervise.rundir.layout import MIB

PERIOD = 1.0
STALLED_AFTER = 60.0
MAX_WAITING_BYTES = 32 * MIB
MAX_WAITING_TASKS = 2000
_WAKE_AT_BYTES = MIB // 2

Task = Callable[[], object]


class Writer:
    """Streams are dropped and counted past a budget of bytes; tasks have their own, so a flood costs no evidence."""

    def __init__(self, root: Path, append: Callable[[str, bytes], None]) -> None:
        self.dropped_bytes = 0
        self.dropped_tasks = 0
        self._root = root
        self._append = append
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._streams: dict[str, bytearray] = {}
        self._gaps: dict[str, int] = {}
        self._waiting_bytes = 0
        self._tasks: deque[tuple[Task, int]] = deque()
        self._task_bytes = 0
        self._chores: list[Task] = []
        self._waiters: list[threading.Event] = []
        self._busy_since: float | None = None
        self._closed = False
        threading.Thread(target=self._run, name="run-directory", daemon=True).start()

    def stream(self, name: str, data: bytes) -> None:
        with self._lock:
            if full := self._waiting_bytes + len(data) > MAX_WAITING_BYTES:
                self._gaps[name] = self._gaps.get(name, 0) + len(data)
                self.dropped_bytes += len(data)
            else:
                self._mark_gap(name)
                self._streams.setdefault(name, bytearray()).extend(data)
                self._waiting_bytes += len(data)
        if full:
            log.info_once(f"{self._root} cannot keep up: its logs will have gaps. The job is not held up.", "slow disk")
        if self._waiting_bytes >= _WAKE_AT_BYTES:
            self._wake.set()

    def submit(self, task: Task, urgent: bool = True, size: int = 0) -> None:
        """`size` is the memory that the task holds while it waits."""
        with self._lock:
            # The last places are for what is urgent.
            room = len(self._tasks) < MAX_WAITING_TASKS // 2 and self._task_bytes < MAX_WAITING_BYTES // 2
            if room or (urgent and len(self._tasks) < MAX_WAITING_TASKS):
                self._tasks.append((task, size))
                self._task_bytes += size
            else:
                self.dropped_tasks += 1
        if urgent:
            self._wake.set()

    def repeat(self, chore: Task) -> None:
        """Run `chore` about once a period, on a wake-up that the writer makes anyway."""
        self._chores.append(chore)

    def stop_repeating(self) -> None:
        self._chores = []

    def flush(self, within: float) -> bool:
        """Wait until all that was handed in has been tried."""
        done = threading.Event()
        with self._lock:
            self._waiters.append(done)
        self._wake.set()
        return done.wait(0 if self._closed else within)

    def close(self, timeout: float, within: float) -> None:
        """Waits for as long as the disk answers within `timeout`, but no longer than `within`."""
        self.stop_repeating()
        deadline = time.monotonic() + within
        while not self._closed and not self.flush(0.5):
            if self._silent_for() > timeout or time.monotonic() > deadline:
                log.info(f"{self._root} does not answer in time: its last records are missing.")
                break
        self._closed = True
        self._wake.set()

    def note_progress(self) -> None:
        """For a long task to call between its files."""
        self._busy_since = time.monotonic()

    def check(self) -> None:
        if self._silent_for() > STALLED_AFTER:
            problem = f"{self._root} has not answered for {STALLED_AFTER:.0f}s."
            log.info_once(f"{problem} The job is not held up.", "slow disk")

    def _silent_for(self) -> float:
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def _mark_gap(self, name: str) -> None:
        if lost := self._gaps.pop(name, 0):
            note = f"\n[supervise] {lost} bytes were dropped here: the disk was too slow.\n".encode()
            self._streams.setdefault(name, bytearray()).extend(note)
            self._waiting_bytes += len(note)

    def _run(self) -> None:
        chores_due = 0.0
        while not self._closed:
            self._wake.wait(PERIOD)
            self._wake.clear()
            with self._lock:
                waiters, self._waiters = self._waiters, []
            self._write_streams()
            if time.monotonic() >= chores_due:
                chores_due = time.monotonic() + PERIOD * 0.9
                for chore in self._chores:
                    self._attempt(chore)
            for _ in range(len(self._tasks)):
                self._attempt(self._next_task())
            for waiter in waiters:
                waiter.set()

    def _next_task(self) -> Task:
        with self._lock:
            task, size = self._tasks.popleft()
            self._task_bytes -= size
        return task

    def _write_streams(self) -> None:
        with self._lock:
            for name in list(self._gaps):
                self._mark_gap(name)
            streams, self._streams = self._streams, {}
        while streams:
            name, data = streams.popitem()
            written = self._attempt(lambda: self._append(name, bytes(data)))  # noqa: B023 (called at once)
            with self._lock:
                self._waiting_bytes -= len(data)
                self.dropped_bytes += 0 if written else len(data)

    def _attempt(self, task: Task) -> bool:
        self._busy_since = time.monotonic()
        try:
            task()
        except OSError as error:
            why = "it was removed" if isinstance(error, FileNotFoundError) else error.strerror
            problem = f"cannot write to {self._root}: {why}."
            log.info_once(f"{problem} The job goes on; records will be missing.", "unwritable")
        except Exception as error:  # fail open: one bad record must not end all the others
            log.note_error()
            why = f"{type(error).__name__}: {error}"
            log.info_once(f"a record could not be kept in {self._root} ({why}).", "bad record")
        else:
            return True
        finally:
            self._busy_since = None
        return False
