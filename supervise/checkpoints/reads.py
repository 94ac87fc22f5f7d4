"""Whether anything on this host has read a checkpoint: the evidence that tells a resume from a fresh start."""

import ctypes
import os
import struct
from collections.abc import Sequence

from supervise import log
from supervise.checkpoints import reading

MAX_WATCHES = 512

_IN_ACCESS, _IN_CLOSE_NOWRITE, _IN_OVERFLOW, _IN_ISDIR = 0x1, 0x10, 0x4000, 0x40000000
_EVENT = struct.Struct("iIII")


class ReadWatch:
    """inotify sees every loader, mmap included, with nothing put into the job. Making one may block."""

    def __init__(self, paths: Sequence[str]) -> None:
        """The first path is the checkpoint that was handed over; a script may as well load one of the others."""
        self._libc = ctypes.CDLL(None)
        self._descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._read: bool | None = None
        with log.suppress(OSError):
            if self._descriptor >= 0 and self._watch_all(paths) and self._sees_our_own_read(paths[0]):
                self._read = False
        if self._read is None:
            self.close()

    def _watch_all(self, paths: Sequence[str]) -> bool:
        places = list(paths)
        for path in paths:
            if os.path.isdir(path):
                inside = {os.path.dirname(name) for name, _ in reading.files_below(path)} - {""}
                places += [os.path.join(path, folder) for folder in inside]
                # An event on a linked file goes to the folder that really holds it.
                places += [entry.path for entry in os.scandir(path) if entry.is_symlink()]
        watch, events = self._libc.inotify_add_watch, _IN_ACCESS | _IN_CLOSE_NOWRITE
        return len(places) <= MAX_WATCHES and all(
            watch(self._descriptor, os.fsencode(place), events) >= 0 for place in places if os.path.exists(place)
        )

    def _sees_our_own_read(self, path: str) -> bool:
        """Some filesystems and sandboxes accept a watch and report nothing."""
        if os.path.isdir(path):
            path = os.path.join(path, next((name for name, found in reading.files_below(path) if found), ""))
        with open(path, "rb", buffering=0) as file:
            file.read(1)
        return self._drain()

    def _drain(self) -> bool:
        seen = False
        with log.suppress(BlockingIOError):
            while not seen:
                data, offset = os.read(self._descriptor, 1 << 16), 0
                while offset < len(data):
                    _, mask, _, length = _EVENT.unpack_from(data, offset)
                    offset += _EVENT.size + length
                    seen |= bool(mask & (_IN_ACCESS | _IN_CLOSE_NOWRITE | _IN_OVERFLOW)) and not mask & _IN_ISDIR
        return seen

    @property
    def gate(self) -> str | None:
        """A path that exists for as long as nothing was read and this process lives."""
        return f"/proc/{os.getpid()}/fd/{self._descriptor}" if self._descriptor >= 0 else None

    def was_read(self) -> bool | None:
        """None if that cannot be known. Never blocks."""
        if self._descriptor >= 0 and self._drain():
            self._read = True
            self.close()
        return self._read

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor, self._read = -1, self._read or None
