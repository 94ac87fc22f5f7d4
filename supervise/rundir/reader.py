"""Finds and reads a run directory, however much of it there is."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from supervise import log
from supervise.errors import SuperviseError
from supervise.model.run import Run
from supervise.parse.decoding import decode
from supervise.rundir import layout
from supervise.rundir.lock import is_held

Stored = TypeVar("Stored")
UNREADABLE = (OSError, ValueError, RecursionError, msgspec.DecodeError)
_MARKS = (layout.RUN, layout.LOCK, layout.EVENTS, layout.JOURNAL, layout.STATUS)


def find_run(given: str | None, live_first: bool = False) -> Path:
    """A run directory, something in one, or a folder of them, of which the latest is taken."""
    start = Path(given or os.environ.get("SUPERVISE_RUN_DIR") or ".").expanduser()
    try:
        if not start.exists():
            remedy = "Give the run directory that supervise named at its start."
            raise SuperviseError(f"{start} does not exist.", remedy)
        for folder in (start, *start.resolve().parents[:3]):
            if _is_run(folder) and (folder is start or given and _is_part(start.resolve().relative_to(folder))):
                return folder
        runs = list(_runs_in(start / layout.RUNS)) or list(_runs_in(start))
        if not runs and not given and not os.access(start, os.W_OK):
            runs = [run for folder in layout.fallback_folders() for run in _runs_in(folder / layout.RUNS)]
    except PermissionError as error:
        remedy = "A run directory is private: ask its owner for supervise report --bundle."
        raise SuperviseError(f"{error.filename} cannot be read.", remedy) from None
    if not runs:
        remedy = "Give a run directory, or run this in the folder where the job was started."
        if start.is_file():
            remedy = (
                "Give a run directory. supervise diagnose reads logs and bundles; tar xf unpacks a bundle into one."
            )
        raise SuperviseError(f"There is no run in {given or start.absolute() / layout.RUNS}.", remedy)
    return max(runs, key=lambda run: (live_first and is_held(run), _began(run), run.name))


def other_live_runs(root: Path) -> list[Path]:
    return [run for run in _runs_in(root.parent) if run != root and is_held(run)]


def read_record(path: Path, kind: type[Stored]) -> Stored | None:
    """None if it is missing or torn."""
    with log.suppress(*UNREADABLE):
        stored = msgspec.json.decode(read_bytes(path))
        schema = stored.get("schema") if isinstance(stored, dict) else None
        if isinstance(schema, int) and schema > layout.SCHEMA:
            raise SuperviseError(
                f"{path} was written by a newer supervise (schema {schema}).", "Upgrade, or use another run directory."
            )
        return msgspec.convert(stored, kind)
    return None


def read_lines(path: Path, kind: Any) -> Iterator[Any]:
    """The whole lines of a JSON-lines file and of the one before it."""
    decoder = msgspec.json.Decoder(kind)
    for part in (layout.older(path), path):
        for line in read_bytes(part).splitlines():
            with log.suppress(*UNREADABLE):
                yield decoder.decode(line)


def read_bytes(path: Path) -> bytes:
    with log.suppress(OSError):
        if path.is_file():
            return decode(path.read_bytes()).encode()
    return b""


def modified(path: Path) -> float:
    with log.suppress(OSError):
        return path.stat().st_mtime
    return 0.0


def _is_run(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    try:
        names = os.listdir(folder)
    except PermissionError:
        if os.access(folder, os.X_OK):
            return False
        raise
    return any(name in _MARKS or name.rstrip("0123456789") in ("attempt-", "incident-") for name in names)


def _is_part(inside: Path) -> bool:
    return inside.parts[0] in _MARKS or inside.parts[0].startswith(("attempt-", "incident-", "dump-"))


def _runs_in(folder: Path) -> Iterator[Path]:
    for child in sorted(folder.iterdir()) if folder.is_dir() else ():
        with log.suppress(OSError):
            # Without a shared filesystem, a node other than 0 has only its own subfolder.
            candidates = (child, *layout.numbered(child, "node").values())
            if run := next((one for one in candidates if (one / layout.RUN).is_file()), None):
                yield run


def _began(root: Path) -> float:
    with log.suppress(SuperviseError):
        if (run := read_record(root / layout.RUN, Run)) and run.attempts:
            return run.attempts[-1].started
    return modified(root / layout.RUN)
