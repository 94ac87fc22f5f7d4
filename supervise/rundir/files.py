"""Writes files that only their owner can read, with secrets masked. Every call here can block and raise."""

import errno
import os
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from supervise import log
from supervise.parse.masking import mask, masked_json
from supervise.rundir import layout

_OURS = re.compile(r"(rank-\d+|launcher)\.log(\.1)?|\.?verdict\.json(\.new)?|captures\.json")


def open_private(path: Path, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def make_folders(root: Path, folder: Path) -> None:
    """Make `folder` and its parents below `root`, which must exist."""
    for part in folder.relative_to(root).parts:
        root /= part
        root.mkdir(0o700, exist_ok=True)


def _encode(content: object) -> bytes:
    """Text, or a record as JSON. Bytes are what `masking` has encoded already."""
    if isinstance(content, bytes):
        return content
    if isinstance(content, str):
        return mask(content).encode(errors="backslashreplace")
    return msgspec.json.format(masked_json(content)) + b"\n"


def write(path: Path, content: object, durable: bool = False) -> None:
    with open(open_private(path, os.O_WRONLY | os.O_TRUNC), "wb") as file:
        file.write(_encode(content))
        file.flush()
        if durable:
            with log.suppress(OSError):  # some mounts cannot
                os.fsync(file.fileno())


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.new")


def replace(path: Path, content: object, durable: bool = False) -> None:
    """A reader sees the old file or the new one, whole."""
    write(draft_of(path), content, durable)
    os.replace(draft_of(path), path)


def append(path: Path, data: bytes, cap: int) -> None:
    """Opened each time, so that other machines see it and a removed folder is noticed."""
    with open(open_private(path, os.O_WRONLY | os.O_APPEND), "ab") as file:
        size = file.tell()
        if not size or size + len(data) <= cap:
            file.write(data)
            return
    os.replace(path, layout.older(path))
    write(path, data)


def make_reserve(root: Path) -> None:
    with log.suppress(OSError):
        write(root / layout.RESERVE, os.urandom(layout.RESERVE_SIZE))  # zeros take no room where a disk compresses


def with_reserve(root: Path, task: Callable[[], None]) -> None:
    """On a full disk, give up some of the reserve and try again: that may be the very failure to be told."""
    try:
        task()
    except OSError as error:
        reserve = root / layout.RESERVE
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not reserve.is_file():
            raise
        with open(open_private(reserve, os.O_WRONLY), "wb") as file:
            file.truncate(reserve.stat().st_size // 2)
        task()


def prune(root: Path, kind: str) -> list[str]:
    """Remove the oldest folders of a kind that are over its caps, but never the first, the newest or a stranger's."""
    most, budget = layout.FOLDER_CAPS[kind]
    folders = [folder for folder in layout.numbered(root, kind).values() if _is_ours(folder)]
    sizes = {folder: sum(_sizes(folder)) for folder in folders}
    removed = []
    for folder in folders[1:-1]:
        if len(sizes) <= most and sum(sizes.values()) <= budget:
            break
        shutil.rmtree(folder, ignore_errors=True)
        del sizes[folder]
        removed.append(folder.name)
    return removed


def _is_ours(folder: Path) -> bool:
    return folder.is_dir() and not folder.is_symlink() and any(map(_OURS.fullmatch, os.listdir(folder)))


def _sizes(folder: Path) -> Iterable[int]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with log.suppress(OSError):
                yield os.lstat(os.path.join(parent, name)).st_size
