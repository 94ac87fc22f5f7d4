"""Turns pids, local ranks, SLURM tasks and group ranks into global ranks, only where the evidence allows it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

from msgspec.structs import replace

from supervise.model.evidence import MOST_RANKS, Clue, Counters, Evidence, Issued, Kind, Speaker, Stacks

_GPUS_IN_A_NODE = 8  # the usual most; a larger world has several nodes
_Seen = TypeVar("_Seen", Clue, Issued, Counters, Stacks)


def resolve_ranks(evidence: Evidence) -> Evidence:
    known = _Identities(evidence)

    def resolve(observations: Iterable[_Seen]) -> tuple[_Seen, ...]:
        return tuple(
            seen if seen.who.rank is not None else replace(seen, who=known.complete(seen)) for seen in observations
        )

    return replace(
        evidence,
        clues=resolve(evidence.clues),
        issued=resolve(evidence.issued),
        counters=resolve(evidence.counters),
        stacks=resolve(evidence.stacks),
    )


def world_size(clues: Iterable[Clue]) -> int | None:
    sizes = (clue.number or 0 for clue in clues if clue.kind in (Kind.WORLD_SIZE, Kind.IDENTITY))
    return max((size for size in sizes if size <= MOST_RANKS), default=0) or None


def from_several_launchers(ended: list[Clue]) -> bool:
    return len({clue.who.host for clue in ended} - {""}) > 1 or len({clue.who.task for clue in ended} - {None}) > 1


class _Identities:
    def __init__(self, evidence: Evidence) -> None:
        clues = evidence.clues
        world = world_size(clues)
        speakers = {seen.who for group in (clues, evidence.issued, evidence.counters) for seen in group}

        self.by_pid: dict[int, set[Speaker]] = defaultdict(set)
        for who in speakers:
            if who.pid is not None and who.rank is not None:
                self.by_pid[who.pid].add(who)
        for clue in clues:  # a communicator's ranks are global if it spans the world
            if clue.kind is Kind.IDENTITY and clue.who.pid and clue.who.rank is None and world and clue.number == world:
                self.by_pid[clue.who.pid].add(replace(clue.who, rank=clue.who.group_rank))

        self.offset = _offset(clues, speakers, world)
        self.tasks_are_ranks = _tasks_are_ranks(evidence, speakers, world)
        self.tags_are_global = _tags_are_global(evidence, world)

    def complete(self, seen: Clue | Issued | Counters | Stacks) -> Speaker:
        of_communicator = isinstance(seen, Clue) and seen.kind is Kind.IDENTITY
        who = replace(seen.who, group_rank=None) if of_communicator else seen.who
        return replace(who, rank=self._rank(who))

    def _rank(self, who: Speaker) -> int | None:
        twins = self.by_pid.get(who.pid or 0, ())
        ranks = {twin.rank for twin in twins if not who.host or not twin.host or _same_host(who.host, twin.host)}
        if len(ranks) == 1:
            return ranks.pop()
        if who.local_rank is not None and self.offset is not None:
            return self.offset + who.local_rank
        if who.task is not None and self.tasks_are_ranks:
            return who.task
        return who.group_rank if self.tags_are_global else None


def _offset(clues: tuple[Clue, ...], speakers: set[Speaker], world: int | None) -> int | None:
    """The global rank of local rank 0, if the text is of one node."""
    ended = [clue for clue in clues if clue.kind in (Kind.EXIT, Kind.CLOSED)]
    offsets = {w.rank - w.local_rank for w in speakers if w.rank is not None and w.local_rank is not None}
    if len(offsets) > 1 or from_several_launchers(ended):
        return None
    if offsets:
        return offsets.pop()
    nodes = [clue for clue in clues if clue.kind is Kind.NODES]
    if stated := max((clue.number or 0 for clue in nodes if not clue.detail), default=0):
        return 0 if stated == 1 else None
    local = {clue.who.pid for clue in ended} - {None}
    if nodes:  # one node is only assumed; its launcher does not list a rank that exited with 0
        return 0 if (world or 0) <= (len(local) + 1 if local else _GPUS_IN_A_NODE) else None
    return 0 if world in (len(local), len({who.local_rank for who in speakers} - {None})) else None


def _tasks_are_ranks(evidence: Evidence, speakers: set[Speaker], world: int | None) -> bool:
    """A SLURM task is either a rank or a whole node's launcher."""
    kinds = {clue.kind for clue in evidence.clues}
    labelled = [who for who in speakers if who.task is not None]
    if Kind.LAUNCHER in kinds or any(w.local_rank is not None or w.rank not in (None, w.task) for w in labelled):
        return False
    dumped = {stacks.who.task for stacks in evidence.stacks} - {None}
    tasks = dumped | {who.task for who in labelled}
    placed = {(clue.who.host, clue.who.task) for clue in evidence.clues if clue.detail == "srun"}
    return (
        Kind.TASK_PER_RANK in kinds
        or len({host for host, _ in placed}) < len(placed)  # tasks share a host
        or (bool(dumped) and len(tasks) > 1)
        or sum(who.rank is not None for who in labelled) > 1  # task 0 has rank 0 either way
        or len(tasks) == world
    )


def _same_host(one: str, other: str) -> bool:
    return one == other or (one.partition(".")[0] == other.partition(".")[0] and not one[0].isdigit())


def _tags_are_global(evidence: Evidence, world: int | None) -> bool:
    """`[Rank 1]` counts within a group. It stands for the global rank while nothing shows a second group."""
    clues = [clue for clue in evidence.clues if clue.kind is not Kind.IDENTITY]
    tagged = [seen.who for group in (clues, evidence.issued, evidence.counters) for seen in group]
    if any(who.rank is not None and who.group_rank not in (None, who.rank) for who in tagged):
        return False
    sizes = {issued.group_size for issued in evidence.issued} - {None}
    if world and sizes - {world}:
        return False
    ended = {clue.who.pid for clue in clues if clue.kind in (Kind.EXIT, Kind.CLOSED)} - {None}
    at_least = max([len(ended), *(who.rank + 1 for who in tagged if who.rank is not None)])
    if any(size and size < at_least for size in sizes):
        return False
    named = [counters for counters in evidence.counters if counters.who.rank is None and counters.failed_at is not None]
    if any(counters.exact_group and counters.group != "0" for counters in named):
        return False
    spellings: dict[tuple[int | None, int | None], set[str]] = defaultdict(set)
    for issued in evidence.issued:
        if issued.who.rank is None and issued.shape and not issued.checked:
            spellings[issued.who.group_rank, issued.sequence].add(issued.shape)
    return all(len(shapes) == 1 for shapes in spellings.values())
