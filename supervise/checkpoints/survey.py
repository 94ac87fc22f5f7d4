"""Reads this node's checkpoints: all of them, or just the newest few of each series."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence

from supervise import log
from supervise.checkpoints import names, reading
from supervise.checkpoints.contents import Contents
from supervise.checkpoints.discovery import Candidate
from supervise.checkpoints.formats import FORMATS, torch_save
from supervise.model.record import Record

# The newest, the one to fall back on, and the one that this is held against.
SHORTLIST = 3


class Listing(Record, frozen=True):
    """What one node has read of the checkpoints on its disk."""

    contents: tuple[Contents, ...] = ()
    unread: tuple[str, ...] = ()  # for each series of which older saves were left unread, the oldest that was read


def survey(root: str, candidates: Sequence[Candidate], everything: bool) -> Listing:
    contents: list[Contents] = []
    unread = []
    for series in _by_series(candidates):
        wanted = series if everything else _shortlist(root, series)
        read = {candidate: read_contents(root, candidate) for candidate in wanted}
        if not all(map(_agrees_with_name, read.values())):
            series = _read_by_step(root, series, read)
        contents.extend(read.values())
        if left := [index for index, candidate in enumerate(series) if candidate not in read]:
            unread.append(series[left[0] - 1].path)
    return Listing(tuple(contents), tuple(unread))


def _read_by_step(root: str, series: list[Candidate], read: dict[Candidate, Contents]) -> list[Candidate]:
    """Where names do not tell the order, add the highest steps to `read`, or else all. Returns the newest first."""
    guesses = {candidate: torch_save.guess_step(os.path.join(root, candidate.path)) for candidate in series}
    series = sorted(series, key=lambda candidate: guesses[candidate] or 0, reverse=True)
    for wanted in (series[:SHORTLIST], series):
        read |= {candidate: read_contents(root, candidate) for candidate in wanted if candidate not in read}
        distinct = None not in guesses.values() and len(set(guesses.values())) == len(guesses)
        if distinct and all(guesses[candidate] == contents.step for candidate, contents in read.items()):
            break
    return series


def newest_of_each_series(root: str, candidates: Sequence[Candidate]) -> list[str]:
    return [candidate.path for series in _by_series(candidates) for candidate in _shortlist(root, series)]


def fingerprint(root: str, candidates: Sequence[Candidate]) -> str:
    """Equal on nodes that share a filesystem, so that only one of them has to read it."""
    newest = [(path, _files_of(os.path.join(root, path))) for path in newest_of_each_series(root, candidates)]
    return hashlib.sha256(repr([candidates, newest]).encode()).hexdigest()[:16]


def _files_of(path: str) -> object:
    try:
        return reading.file_states(path)
    except OSError as error:
        return error.errno


def _by_series(candidates: Sequence[Candidate]) -> list[list[Candidate]]:
    """Each newest first, by name."""
    series = defaultdict(list)
    for candidate in candidates:
        series[names.series_of(candidate.path)].append(candidate)
    return [
        sorted(saves, key=lambda save: names.numbers_of(save.path).order, reverse=True) for saves in series.values()
    ]


def _shortlist(root: str, series: list[Candidate]) -> list[Candidate]:
    if len(series) <= SHORTLIST:
        return series
    orders = [names.numbers_of(candidate.path).order for candidate in series]
    latest = max(series, key=lambda candidate: _modified(os.path.join(root, candidate.path)))
    if all(names.numbers_of(candidate.path).number is None for candidate in series):
        return [one for one in series if one is latest or names.names_a_shard(os.path.basename(one.path))]
    oldest = sorted(set(orders), reverse=True)[:SHORTLIST][-1]
    return [save for save, order in zip(series, orders, strict=True) if order >= oldest or save is latest]


def _modified(path: str) -> float:
    with log.suppress(OSError):
        return os.stat(path).st_mtime
    return 0.0


def _agrees_with_name(contents: Contents) -> bool:
    """Whether names can be trusted to order its series. Scripts differ by one in how they count."""
    numbers = names.numbers_of(contents.path)
    if not contents.exact or contents.step is None:
        return numbers.number is not None
    pairs = [(numbers.step, contents.step), (numbers.bare, contents.step), (numbers.bare, contents.epoch)]
    close = any(named is not None and held is not None and abs(named - held) <= 1 for named, held in pairs)
    return close or (numbers.epoch is not None and numbers.step is None)


def read_contents(root: str, candidate: Candidate) -> Contents:
    path = os.path.normpath(os.path.join(root, candidate.path))
    numbers = names.numbers_of(os.path.basename(path) if candidate.path == "." else candidate.path)
    contents = Contents(candidate.path, candidate.format, numbers.number, numbers.step is not None, numbers.epoch)
    try:
        if os.path.isdir(path):
            reading.read_folder(path, contents)
        else:
            status = os.stat(path)
            contents.sizes[os.path.basename(path)], contents.modified = status.st_size, status.st_mtime
        FORMATS[candidate.format].read(path, contents)
    except OSError as error:
        contents.unreadable = f"{os.path.basename(error.filename or path)} cannot be read: {error.strerror}"
        contents.modified = contents.modified or _modified(os.path.dirname(path))
    contents.begun = contents.begun or contents.modified
    return contents
