"""What one disk holds of one checkpoint, and how a format judges it."""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import NamedTuple

import msgspec


class State(str, Enum):
    """Whether a checkpoint is safe to load."""

    COMPLETE = "complete"
    TORN = "torn"  # its save never ended
    DOUBTFUL = "doubtful"  # not safe to load, but it may once have been: never traded for a start from scratch
    WEIGHTS_ONLY = "weights-only"
    UNKNOWN = "unknown"
    UNREADABLE = "unreadable"
    UNRELATED = "unrelated"  # tensors that are no checkpoint: a cache, an exported model


class Assessment(NamedTuple):
    """A checkpoint's state, with the reason."""

    state: State
    reason: str


class Contents(msgspec.Struct, omit_defaults=True):
    """Filled in by reading, then merged over the nodes. Files are named from the checkpoint's own folder."""

    path: str  # from the checkpoint directory
    format: str
    step: int | None = None
    exact: bool = False  # `step` is the training step, not just a number in the name
    epoch: int | None = None
    last_step: int | None = None  # at which the training is to end
    modified: float = 0.0
    sizes: dict[str, int] = {}  # of every file
    faults: dict[str, str] = {}  # file -> what is wrong with it
    needs: dict[str, int] = {}  # file that a manifest or the world size calls for -> its least size
    traits: set[str] = set()  # what the format noted for its own judgement
    pointer: str | None = None  # the text of the file that is written last to name the newest save
    pointed_at: bool = False  # that file names this save or a later one
    doubt: str = ""
    foreign: str = ""  # why it cannot be checked
    unreadable: str = ""
    begun: float = 0.0  # the time of its oldest file


class Folder(NamedTuple):
    """The names in one folder."""

    path: str  # absolute
    files: frozenset[str]
    folders: frozenset[str]
    aliases: frozenset[str] = frozenset()  # links among those to what is found under its own name

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class Format(NamedTuple):
    """How to recognise, read and judge one kind of checkpoint."""

    name: str
    read: Callable[[str, Contents], None]  # notes the step and what is needed; gets the absolute path
    judge: Callable[[Contents, Contents | None], Assessment]  # pure; also gets the save before it
    claims_folder: Callable[[Folder], bool] = lambda folder: False
    claims_file: Callable[[str], bool] = lambda name: False


def merge(views: Sequence[Contents]) -> Contents:
    """A file is there if any disk has it, and whole if every copy is. The first view names the format."""
    ranked = sorted(views, key=lambda view: not view.exact)
    return Contents(
        views[0].path,
        views[0].format,
        ranked[0].step,
        ranked[0].exact,
        ranked[0].epoch,
        next((view.last_step for view in views if view.last_step), None),
        max(view.modified for view in views),
        _union((view.sizes for view in views), min),
        {name: fault for view in views for name, fault in view.faults.items()},
        _union((view.needs for view in views), max),
        set().union(*(view.traits for view in views)),
        next((view.pointer for view in views if view.pointer is not None), None),
        any(view.pointed_at for view in views),
        max(view.doubt for view in views),
        max(view.foreign for view in views),
        max(view.unreadable for view in views),
        min(view.begun for view in views),
    )


def _union(tables: Iterable[dict[str, int]], pick: Callable[[int, int], int]) -> dict[str, int]:
    union: dict[str, int] = {}
    for table in tables:
        for name, size in table.items():
            union[name] = pick(size, union.get(name, size))
    return union


def find_damage(contents: Contents, also_needed: Iterable[str] = ()) -> str:
    """The first thing that is broken or missing, or nothing."""
    problems = [f"{name} {fault}" for name, fault in sorted(contents.faults.items())]
    for name, least in sorted((dict.fromkeys(also_needed, 0) | contents.needs).items()):
        if name not in contents.sizes:
            problems.append(f"{name} is missing")
        elif contents.sizes[name] < least and name not in contents.faults:
            problems.append(f"{name} has {contents.sizes[name]} of its {least} bytes")
    more = f", and {len(problems) - 1} more" if len(problems) > 1 else ""
    return problems[0] + more if problems else ""


def assess(contents: Contents, also_needed: Iterable[str], reason: str, state: State = State.COMPLETE) -> Assessment:
    """Torn if anything is broken or missing. Otherwise `state`, for `reason`."""
    damage = find_damage(contents, also_needed)
    return Assessment(State.TORN, damage) if damage else Assessment(state, reason)


def count_files(contents: Contents) -> str:
    return "its file is whole" if len(contents.sizes) == 1 else f"its {len(contents.sizes)} files are whole"
