"""The `lock` of a torch extension's build, which outlives its holder and makes the next build wait for ever."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from supervise import log
from supervise.checkpoints.writers import open_files
from supervise.model.capture import Capture, Process
from supervise.system.deadline import call_within

_TIMEOUT = 5.0


class BuildLock(NamedTuple):
    """The lock file of an extension that a process is building."""

    path: str
    identity: tuple[int, int]  # another job may take the same lock later
    holder: psutil.Process


def find_build_locks(pids: Sequence[int], building: Sequence[int]) -> list[BuildLock]:
    """The locks that these processes hold. `building` are those whose stacks show a build."""
    locks = []
    # Only torch's holder has the file open, and for reading; flock libraries open theirs for writing.
    for file in open_files(pids):
        folder, name = os.path.split(file.path)
        if name == "lock" and not file.writable:
            with log.suppress(OSError, psutil.Error):
                status = os.stat(file.path)
                built_here = "torch_extensions" in folder or os.path.exists(os.path.join(folder, "build.ninja"))
                if status.st_size == 0 and (built_here or file.pid in building):
                    locks.append(BuildLock(file.path, (status.st_ino, status.st_mtime_ns), psutil.Process(file.pid)))
    return locks


def remove_build_locks(locks: Sequence[BuildLock]) -> list[str]:
    """Remove those that are still there and whose holders are all dead."""
    held = {lock.path for lock in locks if _is_alive(lock.holder)}
    removed = []
    for lock in locks:
        with log.suppress(OSError):
            status = os.stat(lock.path)
            if lock.path not in held and (status.st_ino, status.st_mtime_ns) == lock.identity:
                os.unlink(lock.path)
                removed.append(lock.path)
    return removed


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class BuildLocks:
    """Noted before a stop, and cleared after it."""

    def __init__(self, processes: Sequence[Process], captures: Sequence[Capture]) -> None:
        building = [
            seen.process.pid
            for capture in captures
            for seen in capture.processes
            for snapshot in seen.snapshots
            if any(frame.file.endswith("cpp_extension.py") for thread in snapshot for frame in thread.frames)
        ]
        self._locks: list[BuildLock] = []
        with log.suppress(OSError):
            self._locks = call_within(_TIMEOUT, lambda: find_build_locks([one.pid for one in processes], building))

    def clear(self) -> list[str]:
        """Returns the paths that it has removed."""
        with log.suppress(OSError):
            return call_within(_TIMEOUT, lambda: remove_build_locks(self._locks)) if self._locks else []
        return []
