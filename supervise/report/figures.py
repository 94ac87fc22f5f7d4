"""What the page shows of one verdict: the grid of ranks, the merged stack tree and the cited lines."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from supervise.diagnose.wording import label, shorten
from supervise.model.verdict import Citation, StackGroup, Verdict
from supervise.parse.masking import mask

MAX_GROUPS = 24
MAX_RANKS = 65_536
MAX_CITATIONS = 30
CONTEXT = 3
LAST_LINES = 6
# The start of a frame's path: down to the package, or else to the file's own folder.
_FAR_FOLDERS = re.compile(r"\(/(?:[^()]{0,300}/(?:(?:site|dist)-packages|python3\.\d+)/|[^()]{0,300}/(?=[^/()]+/))")
_COLOURS = 6
_LONGEST_LINE = 400


class Band(NamedTuple):
    """A stack group, as the legend lists it."""

    style: str
    who: str
    size: int
    doing: str
    where: str
    suspect: bool


class Cell(NamedTuple):
    """One rank in the grid."""

    rank: int
    band: int
    style: str
    host: str


@dataclass
class Branch:
    """A run of frames that the same groups share."""

    frames: list[str]
    who: str
    size: int
    suspect: bool
    style: str = ""  # of its group, if it has only one
    children: list["Branch"] = field(default_factory=list)


class NumberedLine(NamedTuple):
    """A line of a cited file."""

    number: int
    text: str
    cited: bool


class CitedLines(NamedTuple):
    """The cited lines of one file, with those around them."""

    source: str
    lines: list[NumberedLine]


def shown_groups(verdict: Verdict) -> list[StackGroup]:
    """The suspects, then the largest. Half of the places are kept for each."""
    by_size = sorted(verdict.stack_groups, key=lambda group: -_size(group))
    others = [group for group in by_size if not group.suspect]
    suspects = [group for group in by_size if group.suspect][: max(MAX_GROUPS // 2, MAX_GROUPS - len(others))]
    return (suspects + others)[:MAX_GROUPS]


def rank_grid(verdict: Verdict, hosts: Mapping[int, str], world_size: int) -> tuple[list[Band], list[Cell]]:
    groups = shown_groups(verdict)
    bands = [
        Band(style, _who([group]), _size(group), group.doing, group.where or "", group.suspect)
        for group, style in zip(groups, _styles(groups), strict=True)
    ]
    # A worker's group carries its rank too; the suspects come first, and win.
    place = {rank: index for index, group in reversed(list(enumerate(groups))) for rank in group.ranks}
    stacked = {rank for group in verdict.stack_groups for rank in group.ranks}
    culprits = set(verdict.culprit_ranks)
    named = {rank for rank in (*stacked, *culprits, *hosts) if 0 <= rank < MAX_RANKS}
    known = named | set(range(min(world_size, MAX_RANKS)))
    for ranks, style, doing in (
        (culprits - stacked, "odd", "no stack was taken"),
        (stacked - place.keys(), "rest", "in other places"),
        (known - stacked - culprits, "none", "no stack was taken"),
    ):
        if ranks:
            place.update(dict.fromkeys(ranks, len(bands)))
            bands.append(Band(style, label("rank", ranks), len(ranks), doing, "", style == "odd"))
    styles = {rank: "odd" if rank in culprits else bands[place[rank]].style for rank in known}
    return bands, [Cell(rank, place[rank], styles[rank], hosts.get(rank, "")) for rank in sorted(known)]


def stack_tree(verdict: Verdict) -> list[Branch]:
    groups = shown_groups(verdict)
    return _branches([pair for pair in zip(groups, _styles(groups), strict=True) if pair[0].frames], 0)


def excerpts(citations: Sequence[Citation], text_of: Callable[[str], str]) -> Iterator[CitedLines]:
    """Cited lines that lie close together share one excerpt."""
    by_source: dict[str, dict[int, str]] = {}
    for citation in citations[:MAX_CITATIONS]:
        by_source.setdefault(citation.source, {})[citation.line] = citation.text
    for source, cited in by_source.items():
        text = text_of(source)
        # A private key is known only by its first line, which the excerpt may leave out.
        lines = (mask(text) if "PRIVATE KEY" in text else text).removesuffix("\n").split("\n") if text else []
        near = {line + offset for line in cited for offset in range(-CONTEXT, CONTEXT + 1)}
        numbers = sorted({number for number in near if 0 < number <= len(lines)} | cited.keys())
        whole = ((number, lines[number - 1] if 0 < number <= len(lines) else cited[number]) for number in numbers)
        shown = [NumberedLine(number, _fit(line, cited.get(number)), number in cited) for number, line in whole]
        yield CitedLines(source, shown)


def last_words(source: str, text: str) -> Iterator[CitedLines]:
    """The end of a suspect's log, which often shows what it was about to do."""
    if text.strip():
        lines = list(enumerate(mask(text).rstrip().split("\n"), 1))[-LAST_LINES:]
        yield CitedLines(source, [NumberedLine(number, _fit(line, None), False) for number, line in lines])


def _fit(line: str, cited: str | None) -> str:
    """Of a line that a progress bar redrew, what a terminal would have left; or the cited part, if that is lost."""
    shown = shorten(mask(line.rstrip("\r").rpartition("\r")[2][: 20 * _LONGEST_LINE]), _LONGEST_LINE)
    return shown if cited is None or cited.strip()[:40] in shown else shorten(cited, _LONGEST_LINE)


def _branches(members: list[tuple[StackGroup, str]], depth: int) -> list[Branch]:
    forks: dict[str | None, list[tuple[StackGroup, str]]] = {}
    for group, style in members:
        forks.setdefault(group.frames[depth] if depth < len(group.frames) else None, []).append((group, style))
    branches = []
    for frame, fork in forks.items():
        groups = [group for group, _ in fork]
        end = depth
        while end < min(len(group.frames) for group in groups) and len({group.frames[end] for group in groups}) == 1:
            end += 1
        branch = Branch(
            frames=[_FAR_FOLDERS.sub("(", frame) for frame in groups[0].frames[depth:end]],
            who=_who(groups),
            size=len({rank for group in groups for rank in group.ranks}) or sum(map(_size, groups)),
            suspect=all(group.suspect for group in groups),
            style=fork[0][1] if len(fork) == 1 else "",
        )
        if frame is not None and any(len(group.frames) > end for group in groups):
            branch.children = _branches(fork, end)
        branches.append(branch)
    return branches


def _styles(groups: Sequence[StackGroup]) -> list[str]:
    colours = iter(range(_COLOURS))
    return ["odd" if group.suspect else next((f"c{colour}" for colour in colours), "rest") for group in groups]


def _size(group: StackGroup) -> int:
    return len(group.ranks) or len(group.pids) or 1


def _who(groups: Sequence[StackGroup]) -> str:
    if ranks := [rank for group in groups for rank in group.ranks]:
        return label("rank", ranks)
    pids = [str(pid) for group in groups for pid in group.pids]
    return shorten(f"pid{'s' * (len(pids) > 1)} {', '.join(pids)}", 60) if pids else "unnamed"
