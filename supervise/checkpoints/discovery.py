"""Finds what may be checkpoints under a directory, from names alone."""

import errno
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from supervise import log
from supervise.checkpoints import names
from supervise.checkpoints.contents import Folder
from supervise.checkpoints.files import TORCH_SUFFIXES
from supervise.checkpoints.formats import FORMATS, own_layout, pretrained
from supervise.checkpoints.formats.trainer import STATE
from supervise.errors import SuperviseError

MAX_ENTRIES = 2_000_000
MAX_DEPTH = 64
NEVER_ENTERED = frozenset(
    (".git", ".cache", ".venv", "site-packages", "node_modules", "__pycache__", ".ipynb_checkpoints", "__MACOSX")
    + ("wandb", "supervise-runs", "lost+found", ".snapshot", ".snapshots", ".zfs", ".Trash")
)


class Candidate(NamedTuple):
    """A file or folder that is named like a checkpoint."""

    path: str  # from the checkpoint directory; "." if that is itself a checkpoint
    format: str


def discover(root: str, marker: str | None) -> list[Candidate]:
    """`root` is absolute, and need not exist. Raises OSError if it cannot be read."""
    if not os.path.lexists(root):
        return []
    search = _Search(root, marker)
    top = search.list_folder(root)
    own = search.claim(top)
    return [Candidate(".", own)] if own else sorted(search.look_inside(top, 0))


class _Search:
    def __init__(self, root: str, marker: str | None) -> None:
        self._root, self._real_root, self._marker = root, os.path.realpath(root), marker
        self._entered = {self._real_root}
        self._entries = 0

    def list_folder(self, path: str) -> Folder:
        files, folders, aliases = set(), set(), set()
        with os.scandir(path) as entries:
            for entry in entries:
                self._entries += 1
                if self._entries > MAX_ENTRIES:
                    remedy = "Name the folder that the job saves its checkpoints in."
                    raise SuperviseError(f"{self._root} holds over {MAX_ENTRIES:,} files and folders.", remedy)
                if entry.name.startswith("._"):
                    continue
                if entry.is_symlink() and self._is_alias(entry.path):
                    aliases.add(entry.name)
                if (entry.is_symlink() and not os.path.exists(entry.path)) or entry.is_file():
                    files.add(entry.name)
                elif entry.is_dir():
                    folders.add(entry.name)
        return Folder(path, frozenset(files), frozenset(folders), frozenset(aliases))

    def _is_alias(self, link: str) -> bool:
        """A link such as `last.ckpt`, to something that is found under its own name; or a loop."""
        target = os.path.realpath(link)
        if os.path.commonpath([target, self._real_root]) in (target, self._real_root) or target in self._entered:
            return not os.path.isfile(target) or _file_format(os.path.basename(target)) is not None
        if os.path.isdir(target):
            self._entered.add(target)
        return False

    def claim(self, folder: Folder) -> str | None:
        if _is_home_of_saves(folder):
            return None
        known = next((name for name, format in FORMATS.items() if format.claims_folder(folder)), None)
        marked = self._marker and os.path.exists(os.path.join(folder.path, self._marker))
        return own_layout.MARKED.name if marked and known in (None, pretrained.FORMAT.name) else known

    def look_inside(self, folder: Folder, depth: int) -> Iterator[Candidate]:
        for name in folder.files - folder.aliases:
            if claimed := _file_format(name):
                yield self._candidate(os.path.join(folder.path, name), claimed)
        series = defaultdict(list)
        for name in sorted(folder.folders - folder.aliases - NEVER_ENTERED) if depth < MAX_DEPTH else ():
            if name.endswith(names.SET_ASIDE) or names.is_temporary(name):
                continue
            path = os.path.join(folder.path, name)
            try:
                series[names.series_of(name)].append(self.list_folder(path))
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.ENOENT):
                    raise
                if error.errno == errno.EACCES and (names.names_a_save(name) or names.says_checkpoint(name)):
                    yield self._candidate(path, own_layout.FOLDER.name)
        for folders in series.values():
            yield from self._look_at_series(folders, depth + 1)

    def _look_at_series(self, folders: list[Folder], depth: int) -> Iterator[Candidate]:
        """A save that was cut off early shows its format only by its siblings: `checkpoint-10` for `checkpoint-15`."""
        claims = {folder.path: self.claim(folder) for folder in folders}
        strongest = next((name for name in FORMATS if name in claims.values()), None)
        usual = {name for folder in folders if claims[folder.path] == strongest for name in _shape(folder)}
        own_layout_series = any(_is_own_layout(folder) for folder in folders if not claims[folder.path])
        for folder in folders:
            claimed = claims[folder.path]
            if strongest and claimed in (None, pretrained.FORMAT.name) and _shape(folder) <= usual:
                claimed = strongest
            elif not claimed and names.names_a_save(folder.name):
                # Several empty `step_N` are more likely made ahead, for results.
                alone = len(folders) == 1 and names.numbers_in(folder.name).step is not None
                just_made = not _shape(folder) and (alone or names.says_checkpoint(folder.name))
                claimed = own_layout.FOLDER.name if own_layout_series or just_made else None
            if claimed:
                yield self._candidate(folder.path, claimed)
            else:
                yield from self.look_inside(folder, depth)

    def _candidate(self, path: str, format: str) -> Candidate:
        return Candidate(path[len(self._root.rstrip("/")) + 1 :], format)


def _is_home_of_saves(folder: Folder) -> bool:
    """An output folder may hold a last save's files beside the numbered saves, which are the ones to go by."""
    if names.names_a_save(folder.name) or folder.name.endswith(".ckpt"):
        return False
    # Trainer keeps DeepSpeed's global_stepN inside its own checkpoint.
    inside = [name for name in folder.folders if not (name.startswith("global_step") and STATE in folder.files)]
    return any(map(names.names_a_save, inside + [name for name in folder.files if name.endswith(TORCH_SUFFIXES)]))


def _file_format(name: str) -> str | None:
    claiming = (known for known, format in FORMATS.items() if format.claims_file(name))
    return None if names.is_temporary(name) else next(claiming, None)


def _shape(folder: Folder) -> set[str]:
    return {names.series_of(name) for name in folder.files | folder.folders if not names.is_temporary(name)}


def _is_own_layout(folder: Folder) -> bool:
    """Named for a save, and not just the wrapping of one checkpoint or the home of numbered ones."""
    held = [name for name in folder.files | folder.folders if not names.is_temporary(name)]
    parts = [name for name in held if not names.is_log(name)]
    if not names.names_a_save(folder.name) or any(map(_shows_an_experiment, parts)):
        return False
    # `checkpoints_2026/model_500.pt` is a series of saves; `step_500/model_0.pt` is a rank's part of one.
    counted = [names.numbers_in(name).bare for name in parts if names.is_state_file(name)]
    if counted and all(counted) and names.numbers_in(folder.name).bare is not None:
        return False
    if len(parts) == 1 and (names.is_state_file(parts[0]) or _holds_known(folder, parts[0])):
        return False
    if folder.name.isdigit():  # as often a job's id or a date
        return any(names.is_state_file(name) or name == "_CHECKPOINT_METADATA" for name in parts)
    return bool(parts) or (bool(held) and names.says_checkpoint(folder.name))


def _shows_an_experiment(name: str) -> bool:
    """What `sft_ep3/` holds, and `epoch_3/` does not."""
    return names.names_a_save(name) or bool(re.match(r"(?:checkpoints|ckpts|lightning_logs)$|last|best|version_", name))


def _holds_known(folder: Folder, name: str) -> bool:
    path = os.path.join(folder.path, name)
    with log.suppress(OSError):
        inner = Folder(path, frozenset(os.listdir(path)), frozenset())
        return any(format.claims_folder(inner) for format in FORMATS.values())
    return False
