"""Judges and orders the checkpoints in all the nodes' listings. No I/O."""

import heapq
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

from supervise.checkpoints import names
from supervise.checkpoints.contents import Assessment, Contents, State, merge
from supervise.checkpoints.formats import FORMATS, own_layout, safetensors, torch_save
from supervise.checkpoints.survey import Listing
from supervise.model.run import Checkpoint

_OWN_FORMATS = (torch_save.NAME, safetensors.FORMAT.name, own_layout.FOLDER.name)


class Fullness(IntEnum):
    """What a series of loose files holds. A lesser one is chosen only if the job saves nothing fuller."""

    DERIVED = 0  # its name says that it is an average of weights, or a file to start from
    NAMED = 1  # only its names say that it is one
    WEIGHTS = 2
    COUNTED = 3  # a step, and something that we do not know
    MODEL = 4  # a model among other things, but no optimizer
    FULL = 5


class Judged(NamedTuple):
    """A checkpoint that has been read and judged."""

    contents: Contents
    state: State
    reason: str
    fullness: Fullness = Fullness.FULL

    @property
    def path(self) -> str:
        return self.contents.path

    def record(self, root: str) -> Checkpoint:
        held, complete = self.contents, self.state is State.COMPLETE
        path = os.path.normpath(os.path.join(root, held.path))
        return Checkpoint(path, held.step, held.format, complete, self.reason, self.state.value, held.exact)


def judge_all(listings: Iterable[Listing], marker: str | None) -> list[Judged]:
    """Newest first."""
    views = defaultdict(list)
    for listing in listings:
        for contents in listing.contents:
            views[contents.path].append(contents)
    series = defaultdict(list)
    for path, seen in views.items():
        seen.sort(key=lambda view: list(FORMATS).index(view.format))
        series[names.series_of(path)].append(merge(seen))
    judged = [one for saves in series.values() for one in _judge_series(saves, marker)]
    return _newest_first(_with_companions(judged))


def _judge_series(saves: list[Contents], marker: str | None) -> list[Judged]:
    _align_steps(saves)
    saves.sort(key=_age)
    fullness = _fullness(saves)
    marker_in_use = any(marker in save.sizes for save in saves)
    judged = []
    for before, save in zip([None, *saves], saves, strict=False):
        finding = _judge_one(save, before)
        if marker and _is_folder(save) and marker not in save.sizes:
            finding = _without_marker(finding, marker, marker_in_use)
        judged.append(Judged(save, *finding, fullness))
    return judged


def _fullness(saves: list[Contents]) -> Fullness:
    traits = set().union(*(save.traits for save in saves))
    path, trains = saves[0].path, torch_save.OPTIMIZER in traits or saves[0].format not in _OWN_FORMATS
    if names.names_a_start_file(os.path.basename(path)) or (names.names_an_average(path) and not trains):
        return Fullness.DERIVED
    if trains or any(map(_is_folder, saves)):
        return Fullness.FULL
    if torch_save.TRAINING_STATE in traits:
        return Fullness.MODEL
    if torch_save.COUNTS in traits:
        return Fullness.COUNTED
    if torch_save.WEIGHTS in traits:
        return Fullness.WEIGHTS
    return Fullness.NAMED if traits else Fullness.FULL  # none could be read


def _is_folder(save: Contents) -> bool:
    return list(save.sizes) != [os.path.basename(save.path)]


def _judge_one(save: Contents, before: Contents | None) -> Assessment:
    if save.unreadable:
        related = _is_folder(save) and save.sizes or save.step is not None or names.suggests_state(save.path)
        return Assessment(State.UNREADABLE if related else State.UNRELATED, save.unreadable)
    finding = FORMATS[save.format].judge(save, before)
    if save.foreign and _is_folder(save) and finding.state is State.COMPLETE:
        return Assessment(State.UNKNOWN, save.foreign)
    if save.doubt and finding.state in (State.COMPLETE, State.TORN):
        return Assessment(State.DOUBTFUL, save.doubt if finding.state is State.COMPLETE else finding.reason)
    if not save.sizes and save.format != own_layout.FOLDER.name and finding.state is State.TORN:
        return Assessment(State.TORN, "it is empty")
    return finding


def _without_marker(finding: Assessment, marker: str, in_use: bool) -> Assessment:
    if finding.state not in (State.COMPLETE, State.UNKNOWN):
        return finding
    if in_use:
        return Assessment(State.TORN, f"its marker file {marker} is missing")
    return Assessment(State.UNKNOWN, f"neither it nor any save like it has the marker file {marker}")


def _align_steps(saves: list[Contents]) -> None:
    """What the whole saves of a series show about its numbers holds for the torn ones too."""
    exact = [save for save in saves if save.exact]
    if exact and all(names.numbers_of(save.path).number == save.step for save in exact):
        for save in saves:
            save.exact = save.step is not None
    by_epoch = sorted((save.epoch, save.step or 0) for save in exact if save.epoch is not None)
    steps = [step for _, step in by_epoch]
    if len(set(steps)) < len(set(by_epoch)) or steps != sorted(steps):  # the count begins again in each epoch
        for save in saves:
            save.exact = save.exact and save.format == torch_save.LIGHTNING


def _age(save: Contents) -> tuple[float, ...]:
    step = -1 if save.step is None else save.step
    return (-1 if save.exact or save.epoch is None else save.epoch, step, save.modified)


def _with_companions(judged: list[Judged]) -> list[Judged]:
    """Loose files with one number are one save: `model-20.pt` and `optim-20.pt`, or a file for each rank."""
    saves: defaultdict[str, dict[tuple[int, ...], list[Judged]]] = defaultdict(lambda: defaultdict(list))
    for one in judged:
        numbers = names.numbers_of(one.path)
        if one.contents.format == torch_save.NAME and numbers.number is not None:
            saves[os.path.dirname(one.path)][numbers.order].append(one)
        elif one.contents.format == torch_save.NAME and names.names_a_shard(os.path.basename(one.path)):
            saves[names.series_of(one.path)][()].append(one)
    spoiled = {}
    for numbered in saves.values():
        before: list[Judged] = []
        for _, files in sorted(numbered.items()):
            if reason := _lacking(files, before):
                spoiled.update({one.path: reason for one in files if one.state is State.COMPLETE})
            before = files
    return [one._replace(state=State.TORN, reason=spoiled[one.path]) if one.path in spoiled else one for one in judged]


def _lacking(files: Sequence[Judged], before: Sequence[Judged]) -> str:
    parts, earlier = (
        [one for one in group if names.names_a_part(os.path.basename(one.path))] for group in (files, before)
    )
    for one in files:
        if one.contents.faults and (parts or earlier):
            return f"{os.path.basename(one.path)}, of the same save, is torn"
    shards = [one for one in parts if names.names_a_shard(os.path.basename(one.path)) and one.contents.exact]
    for one, other in itertools.pairwise(sorted(shards, key=lambda one: one.path)):
        if names.series_of(one.path) == names.series_of(other.path) and one.contents.step != other.contents.step:
            return f"{os.path.basename(one.path)} and {os.path.basename(other.path)} are of different steps"
    if len(parts) < len(earlier):
        return f"its save has {len(files)} of the {len(before)} files of the one before"
    return ""


def _newest_first(judged: list[Judged]) -> list[Judged]:
    """Training steps compare with each other, other numbers only within their series, and the rest by time."""
    chains = defaultdict(list)
    for one in judged:
        chains[None if one.contents.exact else names.series_of(one.path)].append(one)
    ordered = [sorted(chain, key=_preference, reverse=True) for chain in chains.values()]
    return list(heapq.merge(*ordered, key=lambda one: one.contents.modified, reverse=True))


def _preference(one: Judged) -> tuple[object, ...]:
    """Of one step, a torn file comes first, to be set aside, and rank 0's before its peers'."""
    *numbers, modified = _age(one.contents)
    name = os.path.basename(one.path)
    part = names.names_a_part(name)
    return (*numbers, one.state is not State.COMPLETE, not part, [-ord(c) for c in name] if part else [], modified)
