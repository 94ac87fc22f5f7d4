"""Moves torn checkpoints out of every scan's sight, and mends the pointers to them. Nothing is deleted.

Each step is one rename, pointers come first, and a step that is found done is skipped. So a kill at any
point leaves what the next start finishes, and nodes that share the filesystem may all do it at once.
"""

import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator

from supervise import log
from supervise.checkpoints import files, names
from supervise.checkpoints.choosing import Choice
from supervise.checkpoints.formats import accelerate, deepspeed, megatron
from supervise.model.run import Checkpoint

_POINTER_NAME = re.compile(r"(?:latest|last)(?:[-_]\w+)?(?:\.txt)?")


def set_aside(root: str, choice: Choice, batch: str) -> dict[str, str]:
    """Returns where each path went, for those that this call moved. `batch` is the same on every node."""
    if choice.chosen and not os.path.isabs(choice.chosen.path):
        _mend_framework_pointer(root, choice.chosen, batch)
        for torn in choice.to_set_aside:
            _mend_other_pointers(root, torn, choice.chosen.path, batch)
    moved = {path: move_aside(root, path, batch) for path in choice.to_set_aside}
    return {path: place for path, place in moved.items() if place}


def _places(root: str, path: str, batch: str, suffix: str) -> Iterator[str]:
    """Where to keep `path`, best first: never in the folder that it lies in, if that can be helped."""
    real = os.path.realpath(root)
    parent, name = os.path.split(real)
    if "/" not in path and name and real != os.path.realpath(os.curdir):
        yield os.path.join(parent, f".{name}{names.SET_ASIDE}", batch, path)
    # The suffix hides it from a recursive search for *.pt.
    kept = os.path.join(batch, path + suffix)
    if "/" in path or not accelerate.is_automatic(os.path.join(real, path)):
        yield os.path.join(root, names.SET_ASIDE, kept)
    if "/" in path:  # a link or a mount leads to another filesystem
        folder = os.path.realpath(os.path.join(root, os.path.dirname(path)))
        yield os.path.join(os.path.dirname(folder), f".{os.path.basename(folder)}{names.SET_ASIDE}", kept)
        if not accelerate.is_automatic(os.path.join(root, path)):
            yield os.path.join(folder, names.SET_ASIDE, kept)


def make_place(root: str, path: str, batch: str, suffix: str = ".torn") -> Iterator[str]:
    device = os.stat(os.path.dirname(os.path.join(root, path))).st_dev
    for place in _places(root, path, batch, suffix):
        home = place[: place.rindex(f"{names.SET_ASIDE}/")]
        with log.suppress(OSError):
            if os.stat(os.path.dirname(home)).st_dev == device:
                os.makedirs(os.path.dirname(place), exist_ok=True)
                yield place


def move_aside(root: str, path: str, batch: str) -> str | None:
    source = os.path.join(root, path)
    if not os.path.lexists(source):
        return None
    problem = OSError(errno.EACCES, "there is no folder on its filesystem that it can be moved to", source)
    for place in make_place(root, path, batch):
        try:
            os.rename(source, place)
        except FileNotFoundError:  # another node was first
            return None
        except OSError as error:
            problem = error
        else:
            return place
    if os.path.lexists(source):
        raise problem
    return None


def _mend_framework_pointer(root: str, chosen: Checkpoint, batch: str) -> None:
    folder, name = os.path.split(chosen.path)
    if chosen.path == ".":
        return
    if chosen.format == deepspeed.FORMAT.name:
        _rewrite(root, os.path.join(folder, deepspeed.POINTER), name, batch)
    elif chosen.format == megatron.FORMAT.name:
        tracker = os.path.join(folder, megatron.POINTER)
        if files.read_pointer(os.path.join(root, tracker)) not in (None, str(chosen.step)):
            move_aside(root, os.path.join(folder, megatron.BINARY_POINTER), batch)
            _rewrite(root, tracker, str(chosen.step), batch)


def _mend_other_pointers(root: str, torn: str, chosen: str, batch: str) -> None:
    """A script's own `latest`, as a link or as text, that names the torn checkpoint."""
    folder, name = os.path.split(torn)
    if folder != os.path.dirname(chosen) or not os.path.lexists(os.path.join(root, torn)):
        return
    for entry in list(os.scandir(os.path.join(root, folder))):
        path = os.path.join(folder, entry.name)
        if entry.is_symlink():
            if os.path.basename(target := os.readlink(entry.path).rstrip("/")) == name != entry.name:
                _relink(root, path, os.path.join(os.path.dirname(target), os.path.basename(chosen)), batch)
        elif _POINTER_NAME.fullmatch(entry.name):
            text = files.read_pointer(entry.path) or ""
            if os.path.basename(text) == name:
                _rewrite(root, path, os.path.join(os.path.dirname(text), os.path.basename(chosen)), batch)


def _rewrite(root: str, path: str, text: str, batch: str) -> None:
    pointer = os.path.join(root, path)
    if files.read_pointer(pointer) in (None, text):
        return
    fresh = _keep_copy(root, path, batch)
    with open(fresh, "wb") as file:
        file.write(os.fsencode(text))
        file.flush()
        os.fsync(file.fileno())
    shutil.copymode(pointer, fresh)
    os.replace(fresh, pointer)


def _relink(root: str, path: str, target: str, batch: str) -> None:
    fresh = _keep_copy(root, path, batch)
    os.symlink(target, fresh)
    os.replace(fresh, os.path.join(root, path))


def _keep_copy(root: str, path: str, batch: str) -> str:
    """Copy a pointer, under a name that no other node picks. Returns a free name beside the copy."""
    for place in make_place(root, path, batch):
        copy = f"{place.removesuffix('.torn')}.{secrets.token_hex(3)}"
        shutil.copy2(os.path.join(root, path), copy, follow_symlinks=False)
        return f"{copy}.new"
    raise OSError(errno.EACCES, "there is no folder on its filesystem to keep a copy in", os.path.join(root, path))
