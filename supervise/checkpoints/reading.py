"""Reads the files of one checkpoint into its Contents: the part that every format shares."""

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from typing import Any

from supervise import log
from supervise.checkpoints import files, names
from supervise.checkpoints.contents import Contents
from supervise.parse import pickles

MAX_DEPTH = 4
MAX_RANKS = 1 << 20
# Hosts that write to one filesystem stamp files with their own clocks.
CLOCK_SLACK = 0.05

_FRAMEWORK_FILE = re.compile(r"(?:pytorch_model|adapter_model|optimizer|scheduler|random_states|training_args)[^/]*$")


def files_below(folder: str, depth: int = MAX_DEPTH) -> Iterator[tuple[str, os.stat_result | None]]:
    """Each regular file with its name from `folder`; None for a link that leads nowhere."""
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not entry.name.startswith("._")]
    for entry in entries:
        try:
            status = entry.stat()
        except FileNotFoundError:
            yield entry.name, None
            continue
        if stat.S_ISREG(status.st_mode):
            yield entry.name, status
        elif stat.S_ISDIR(status.st_mode) and depth and not entry.name.endswith(names.SET_ASIDE):
            yield from ((f"{entry.name}/{name}", found) for name, found in files_below(entry.path, depth - 1))


def file_states(path: str) -> list[tuple[str, int, int]]:
    """The name, size and time of each file of a checkpoint, which may itself be a file."""
    found = files_below(path) if os.path.isdir(path) else [("", os.stat(path))]
    return sorted((name, status.st_size, status.st_mtime_ns) for name, status in found if status)


def read_folder(folder: str, contents: Contents) -> None:
    """Check every file of a kind that can be checked."""
    for name, status in files_below(folder):
        if status is None:
            if names.is_state_file(name):
                contents.unreadable = f"{name} is a link that leads nowhere"
        elif not names.is_temporary(os.path.basename(name)):
            contents.sizes[name] = status.st_size
            contents.modified = max(contents.modified, status.st_mtime)
            contents.begun = min(contents.begun or status.st_mtime, status.st_mtime)
            with noting_faults(contents, name):
                _check_file(folder, name, contents)
    contents.modified = contents.modified or os.stat(folder).st_mtime


@contextlib.contextmanager
def noting_faults(contents: Contents, name: str) -> Iterator[None]:
    try:
        yield
    except files.Torn as fault:
        contents.faults[name] = str(fault)
    except files.Foreign as why:
        contents.foreign = f"{name} {why}"


def _check_file(folder: str, name: str, contents: Contents) -> None:
    path = os.path.join(folder, name)
    if name.endswith(".safetensors"):
        files.read_safetensors_header(path)
    elif name.endswith(".index.json"):
        shards = files.read_json_object(path).get("weight_map")
        for shard in shards.values() if isinstance(shards, dict) else ():
            contents.needs[os.path.join(os.path.dirname(name), str(shard))] = 1
    elif name.endswith(files.TORCH_SUFFIXES) or (_FRAMEWORK_FILE.match(name) and name.endswith(files.SHARED_SUFFIXES)):
        try:
            files.read_torch_pickle(path)
        except files.Foreign as why:
            # A script's own extras may be anything; a file that the framework loads may not.
            if _FRAMEWORK_FILE.match(name) and not _begins(path, b"\x80", b"PK"):
                raise files.Torn(str(why)) from None
    elif name.endswith(files.SHARED_SUFFIXES) and _begins(path, b"PK") or name.startswith("custom_checkpoint_"):
        with log.suppress(files.Foreign):
            files.read_torch_pickle(path)
    if shard := re.fullmatch(r"(.*-)\d{5}(-of-(\d{5})\.(safetensors|bin))", name):
        for number in range(1, int(shard[3]) + 1):
            contents.needs.setdefault(f"{shard[1]}{number:05}{shard[2]}", 1)
        contents.needs[f"{shard[1][:-1]}.{shard[4]}.index.json"] = 1


def _begins(path: str, *magic: bytes) -> bool:
    with open(path, "rb") as file:
        return file.read(2).startswith(magic)


def outline_of(folder: str, name: str, contents: Contents) -> pickles.Outline:
    """The values in one of its torch.save files; none if that is missing, torn or too large."""
    if name in contents.sizes and name not in contents.faults:
        with log.suppress(files.Torn, files.Foreign, pickles.TooLarge, ValueError):
            return pickles.outline(files.read_torch_pickle(os.path.join(folder, name)))
    return pickles.Outline()


def note_step(contents: Contents, value: Any) -> None:
    if (step := pickles.whole_number(value)) is not None:
        contents.step, contents.exact = step, True


def rank_count(value: Any) -> int:
    return min(pickles.whole_number(value) or 0, MAX_RANKS)


def note_rewriting(folder: str, last: str, earlier: list[str], contents: Contents) -> None:
    """A save into an old checkpoint's place, cut off, leaves whole files of two different steps."""
    closed = os.stat(os.path.join(folder, last)).st_mtime
    for name in sorted(earlier):
        if os.stat(os.path.join(folder, name)).st_mtime > closed + CLOCK_SLACK:
            contents.doubt = f"{name} is newer than {last}, so a later save was cut off; after a copy, touch {last}"
            return


def matching(pattern: str, contents: Contents) -> list[re.Match[str]]:
    return [match for name in sorted(contents.sizes) if (match := re.fullmatch(pattern, name))]


def need_every_rank(pattern: str, spelling: str, contents: Contents) -> list[str]:
    """The files of all ranks up to the highest that wrote one."""
    ranks = [int(match[1]) for match in matching(pattern, contents)]
    return [spelling.format(rank) for rank in range(rank_count(max(ranks, default=-1) + 1))]
