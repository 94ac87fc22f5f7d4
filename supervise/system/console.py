"""The user's stdout and stderr, and the stand-ins for them that the job writes to."""

import errno
import fcntl
import os
import termios
import time
from collections.abc import Callable

from supervise import log
from supervise.system.writer import BoundedWriter

BACKLOG_BYTES = 64 << 20
_PIPE_BYTES = 256 << 10


def file_identity(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


class Stream:
    """Our stdout or stderr."""

    def __init__(self, descriptor: int, name: str) -> None:
        self.name = name
        self.writer = BoundedWriter(descriptor, BACKLOG_BYTES)
        self.mid_line = False
        self.descriptor = descriptor

    @property
    def room(self) -> int:
        """Bytes that may yet wait for the reader. With none left the job has to wait, as it would without us."""
        return max(BACKLOG_BYTES - self.writer.backlog, 0)

    def write(self, data: bytes) -> None:
        self.writer.write(data, essential=True)
        self.mid_line = not data.endswith(b"\n")

    def sync(self, tell: Callable[[int], None]) -> None:
        """fsync what has been written so far, and tell the errno or 0."""

        def sync_and_tell() -> None:
            try:
                os.fsync(self.descriptor)
            except OSError as error:
                tell(error.errno or errno.EIO)
            else:
                tell(0)

        self.writer.then(sync_and_tell)

    def open_stand_in(self) -> tuple[int, int]:
        """Our end and the job's: a terminal if this is one, so that progress bars behave the same."""
        if os.isatty(self.descriptor):
            with log.suppress(OSError):
                return self._open_terminal()
        ours, theirs = os.pipe()
        with log.suppress(OSError):
            fcntl.fcntl(ours, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        return ours, theirs

    def _open_terminal(self) -> tuple[int, int]:
        ours, theirs = os.openpty()
        modes = termios.tcgetattr(theirs)
        modes[1] &= ~termios.OPOST  # the real terminal adds the carriage returns
        termios.tcsetattr(theirs, termios.TCSANOW, modes)
        self.copy_size_to(ours)
        return ours, theirs

    def copy_size_to(self, stand_in: int) -> None:
        with log.suppress(OSError):
            fcntl.ioctl(stand_in, termios.TIOCSWINSZ, fcntl.ioctl(self.descriptor, termios.TIOCGWINSZ, bytes(8)))


class Console:
    """Both streams, and our own messages on stderr."""

    def __init__(self) -> None:
        self.stderr = Stream(2, "stderr")
        # Where both lead to one place they share one stream, which keeps their order.
        self.stdout = self.stderr if file_identity(1) == file_identity(2) else Stream(1, "stdout")
        self.streams = {self.stdout, self.stderr}

    def say(self, text: str) -> None:
        line = f"[supervise] {time.strftime('%H:%M:%S')} {text}\n"
        self.stderr.write(b"\n" * self.stderr.mid_line + line.encode(errors="replace"))

    def flushed(self, timeout: float) -> bool:
        """All is written, or the reader has taken nothing for `timeout` seconds."""
        return all(not stream.writer.backlog or stream.writer.stalled_for > timeout for stream in self.streams)

    def report_losses(self) -> None:
        for stream in self.streams:
            writer = stream.writer
            if lost := writer.backlog:
                self.say(f"{stream.name} was not being read at the stop: {lost:,} bytes are only in the run's logs.")
            if writer.error and writer.error.errno != errno.EPIPE:
                self.say(f"{stream.name} could not be written ({writer.error.strerror}). See the run's logs.")
