"""Keeps stdout and stderr behaving as they do without supervise, although they are pipes to the guardian."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any, Callable

# Set when PYTHONUNBUFFERED is ours, as the fallback for a Python that the probe does not reach.
LINE_BUFFERED = "SUPERVISE_LINE_BUFFERED"
_TIMEOUT = 2.0
_PIPE_BUF = 4096  # a longer write to a full pipe is mixed with other processes' writes
_EINVAL = 22


class Streams:
    """Keeps a Python's stdout and stderr behaving as they would without us."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._owner = 0  # the process that last asked for channels of its own

    def install(self, command: Sequence[str]) -> None:
        rebuffer = os.environ.get(LINE_BUFFERED) == os.environ.get("PYTHONUNBUFFERED") == "1" and not _has_u(command)
        for stream in filter(None, (sys.stdout, sys.stderr)):
            self._write_whole_lines(stream, rebuffer)
        for name in ("fsync", "fdatasync"):
            setattr(os, name, self._syncing(getattr(os, name)))

    def take_own_channels(self, rank: int | None) -> None:
        """Under the same rank if none is given. A stream that the user redirected stays as it is."""
        self._owner = os.getpid()
        places, replacements = self._ask(b"own" if rank is None else b"%d" % rank, (1, 2), _TIMEOUT)
        for stream, place in zip((1, 2), places):
            if place < len(replacements):
                os.dup2(replacements[place], stream)
        for replacement in replacements:
            os.close(replacement)

    def _write_whole_lines(self, stream: Any, rebuffer: bool) -> None:
        """Unbuffered, print() writes a line and its newline apart, and another process's line gets in between."""
        if rebuffer:
            stream.reconfigure(write_through=False, line_buffering=stream is sys.stderr or stream.isatty())
        plain_write, flush, unflushed = stream.write, stream.flush, 0

        def write(text: str) -> Any:
            nonlocal unflushed
            if not isinstance(text, str):
                return plain_write(text)
            unflushed += len(text) if text.isascii() else 4 * len(text)
            if unflushed >= _PIPE_BUF and self._owner != os.getpid():
                self.take_own_channels(None)
            if rebuffer and text.startswith("\r"):  # the redraw before it is complete
                flush()
            written = plain_write(text)
            if text.endswith(("\n", "\r")):
                unflushed = 0
                if rebuffer:
                    flush()
            return written

        stream.write = write

    def _syncing(self, plain_sync: Callable[[Any], None]) -> Callable[[Any], None]:
        """A pipe cannot be synced, so the guardian does it to the file behind ours."""

        def sync(fd: Any) -> None:
            try:
                plain_sync(fd)
            except OSError as error:
                shown = (fd if isinstance(fd, int) else fd.fileno(),) if error.errno == _EINVAL else ()
                answer = self._ask(b"sync", shown, None)[0] if shown else b""
                if not answer:
                    raise
                if answer[0]:
                    raise OSError(answer[0], os.strerror(answer[0])) from None

        sync.__name__ = sync.__qualname__ = plain_sync.__name__
        sync.__module__, sync.__doc__ = "os", plain_sync.__doc__  # so that it can still be pickled
        return sync

    def _ask(self, request: bytes, shown: Sequence[int], timeout: float | None) -> tuple[bytes, Sequence[int]]:
        """The guardian's answer and the descriptors that came with it; nothing if it cannot be asked."""
        try:
            import _socket
            import array

            guardian = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
            try:
                guardian.settimeout(timeout)
                guardian.connect(f"\0{self._address}-output")
                rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, array.array("i", shown))]
                guardian.sendmsg([request], rights, _socket.MSG_NOSIGNAL)
                answer, attached, _, _ = guardian.recvmsg(2, _socket.CMSG_SPACE(8))
            finally:
                guardian.close()
        except (OSError, ImportError):  # the latter while Python shuts down
            return b"", ()
        return answer, array.array("i", b"".join(data for _, _, data in attached))


def _has_u(command: Sequence[str]) -> bool:
    """Whether Python's own options, which end where the script's arguments begin, include -u."""
    options = command[1 : len(command) - len(sys.argv) + 1]
    return any(word[:1] == "-" and "u" in word and word[1:].isalpha() and word[1] not in "WXmc" for word in options)
