"""Samples and captures with each repeated part written once.

Most ranks stand in the same place and belong to the same groups. A message holds each distinct stack, collective and
group once, and node 0 decodes each once however many nodes send it, so its memory grows with what differs.
"""

import functools
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from supervise.model.capture import Capture, ProcessCapture
from supervise.model.collectives import Collective, FlightRecord
from supervise.model.record import Record
from supervise.model.sample import Sample
from supervise.model.stacks import Frame, Snapshot

MAX_RANKS = 1 << 20
MAX_REMEMBERED_BYTES = 8 << 20
MAIN_THREAD = -1

Strides = tuple[tuple[int, int, int], ...]
"""A set of ranks as the start, stop and step of ranges."""


class PackedRecords(Record, frozen=True):
    """Numbers here and below are places in the message's `parts`."""

    collectives: tuple[tuple[int, int], ...] = ()  # each without its frames, and those
    members: dict[str, int] = {}


class RecordsTable(Record, frozen=True):
    """The ranks' collective records and stacks, each distinct one once."""

    distinct: tuple[PackedRecords, ...]
    by_rank: dict[int, int]  # from a place in the sample's ranks to one in `distinct`
    parts: tuple[Raw, ...]
    stacks: "dict[int, PackedSnapshot]" = {}  # by the same places


class PackedSample(Record, frozen=True):
    """A Sample on its way to node 0."""

    sample: Sample  # without its ranks' records and stacks
    records: Raw = Raw()  # a RecordsTable, left unread until a proof is sought


class PackedSnapshot(Record, frozen=True, array_like=True):
    """A place in `parts`, and the thread ids that were taken out."""

    signature: int
    thread_ids: tuple[int, ...] = ()


class PackedProcess(Record, frozen=True):
    """A ProcessCapture with places in `parts` for what repeats."""

    rest: ProcessCapture
    command: int
    environment: int
    snapshots: tuple[PackedSnapshot, ...] = ()
    native: PackedSnapshot | None = None
    records: PackedRecords | None = None


class PackedCapture(Record, frozen=True):
    """A Capture on its way to node 0."""

    rest: Capture
    processes: tuple[PackedProcess, ...] = ()
    parts: tuple[Raw, ...] = ()
    earlier: "PackedCapture | None" = None


def to_strides(ranks: Sequence[int]) -> Strides:
    strides = []
    first = 0
    while first < len(ranks):
        step = (ranks[first + 1] - ranks[first] if first + 1 < len(ranks) else 0) or 1
        last = first
        while last + 1 < len(ranks) and ranks[last + 1] - ranks[last] == step:
            last += 1
        strides.append((ranks[first], ranks[last] + step, step))
        first = last + 1
    return tuple(strides)


def from_strides(strides: Strides) -> tuple[int, ...]:
    ranges = [range(*stride) for stride in strides]
    if sum(map(len, ranges)) > MAX_RANKS:
        raise ValueError(f"a group of over {MAX_RANKS} ranks")
    return tuple(rank for ranks in ranges for rank in ranks)


def signature(snapshot: Snapshot, pid: int) -> Snapshot:
    """What is left of a snapshot without the thread ids, which differ in every process."""
    return tuple(replace(thread, id=MAIN_THREAD if thread.id == pid else 0) for thread in snapshot)


class Packer:
    """Writes equal parts once."""

    def __init__(self) -> None:
        self._parts: dict[bytes, int] = {}
        self._to_strides = functools.cache(to_strides)

    def sample(self, sample: Sample, with_inputs: bool) -> PackedSample:
        """`with_inputs`: with what only a replay needs, the stacks and the GPUs' baselines."""
        if not with_inputs:
            sample = replace(sample, gpus=tuple(replace(gpu, baseline=None) for gpu in sample.gpus))
        ranks, distinct, by_rank, stacks = list(sample.ranks), [], {}, {}
        for place, rank in enumerate(ranks):
            if rank.look and rank.look.stacks and with_inputs:
                stacks[place] = self._snapshot(rank.look.stacks, rank.pid)
            if rank.look and rank.look.records:
                unframed = tuple(replace(collective, frames=()) for collective in rank.look.records.collectives)
                records = self._records(replace(rank.look.records, collectives=unframed))
                if records not in distinct:
                    distinct.append(records)
                by_rank[place] = distinct.index(records)
            ranks[place] = replace(rank, look=rank.look and replace(rank.look, records=None, stacks=None))
        bare = replace(sample, ranks=tuple(ranks))
        if not by_rank and not stacks:
            return PackedSample(bare)
        table = RecordsTable(tuple(distinct), by_rank, self._take_parts(), stacks)
        return PackedSample(bare, Raw(msgspec.json.encode(table)))

    def capture(self, capture: Capture) -> PackedCapture:
        earlier = self.capture(capture.earlier) if capture.earlier else None
        processes = tuple(map(self._process, capture.processes))
        return PackedCapture(replace(capture, processes=(), earlier=None), processes, self._take_parts(), earlier)

    def _process(self, taken: ProcessCapture) -> PackedProcess:
        process = taken.process
        bare = replace(process, command=(), environment={})
        return PackedProcess(
            replace(taken, process=bare, snapshots=(), native=(), records=None),
            self._part(process.command),
            self._part(process.environment),
            tuple(self._snapshot(snapshot, process.pid) for snapshot in taken.snapshots),
            self._snapshot(taken.native, process.pid) if taken.native else None,
            self._records(taken.records) if taken.records else None,
        )

    def _snapshot(self, snapshot: Snapshot, pid: int) -> PackedSnapshot:
        needs_ids = any(thread.id not in (0, pid) for thread in snapshot)
        thread_ids = tuple(thread.id for thread in snapshot) if needs_ids else ()
        return PackedSnapshot(self._part(signature(snapshot, pid)), thread_ids)

    def _records(self, records: FlightRecord) -> PackedRecords:
        members = {group: self._part(self._to_strides(ranks)) for group, ranks in records.members.items()}
        collectives = ((self._part(replace(each, frames=())), self._part(each.frames)) for each in records.collectives)
        return PackedRecords(tuple(collectives), members)

    def _part(self, part: object) -> int:
        return self._parts.setdefault(msgspec.json.encode(part), len(self._parts))

    def _take_parts(self) -> tuple[Raw, ...]:
        parts, self._parts = self._parts, {}
        return tuple(map(Raw, parts))


class Unpacker:
    """Equal parts come out as one object. A message that makes no sense raises ValueError."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, bytes], Any] = {}
        self._remembered = 0
        self._groups_told: set[tuple[int, str, int]] = set()
        self._parts: list[bytes] = []  # of the open message, as are the next two
        self._histories: dict[tuple[tuple[int, int], ...], tuple[Collective, ...]] = {}
        self._without_members: dict[int, FlightRecord] = {}  # by the id of a history

    def with_records(self, sample: Sample, records: bytes) -> Sample:
        table = msgspec.json.decode(records, type=RecordsTable)
        self._open(table.parts)
        distinct = dict(enumerate(map(self._records, table.distinct)))
        ranks = list(sample.ranks)
        for place, rank in enumerate(ranks):
            if rank.look:
                stacks = self._snapshot(table.stacks[place], rank.pid) if place in table.stacks else None
                look = replace(rank.look, records=distinct.get(table.by_rank.get(place, -1)), stacks=stacks)
                ranks[place] = replace(rank, look=look)
        return replace(sample, ranks=tuple(ranks))

    def capture(self, packed: PackedCapture, age: int = 0) -> Capture:
        """Only the first rank to name a group keeps its members: every rank listing every rank is quadratic."""
        earlier = self.capture(packed.earlier, age + 1) if packed.earlier else None
        self._open(packed.parts)
        processes = tuple(self._process(process, age) for process in packed.processes)
        return replace(packed.rest, processes=processes, earlier=earlier)

    def _process(self, packed: PackedProcess, age: int) -> ProcessCapture:
        bare = packed.rest.process
        command = self._part(packed.command, tuple[str, ...])
        environment = self._part(packed.environment, dict[str, str])
        distinct = {snapshot: self._snapshot(snapshot, bare.pid) for snapshot in set(packed.snapshots)}
        return replace(
            packed.rest,
            process=replace(bare, command=command, environment=environment),
            snapshots=tuple(distinct[snapshot] for snapshot in packed.snapshots),
            native=self._snapshot(packed.native, bare.pid) if packed.native else (),
            records=self._untold(self._records(packed.records), age) if packed.records else None,
        )

    def _snapshot(self, packed: PackedSnapshot, pid: int) -> Snapshot:
        threads: Snapshot = self._part(packed.signature, Snapshot)
        ids = packed.thread_ids or [pid if thread.id == MAIN_THREAD else 0 for thread in threads]
        return tuple(replace(thread, id=id) if id else thread for thread, id in zip(threads, ids, strict=True))

    def _records(self, packed: PackedRecords) -> FlightRecord:
        members = {group: self._part(place, Strides) for group, place in packed.members.items()}
        if packed.collectives not in self._histories:
            self._histories[packed.collectives] = tuple(self._collective(*places) for places in packed.collectives)
        return FlightRecord(self._histories[packed.collectives], members)

    def _collective(self, bare: int, frames: int) -> Collective:
        collective: Collective = self._part(bare, Collective)
        stack = self._part(frames, tuple[Frame, ...])
        return replace(collective, frames=stack) if stack else collective

    def _untold(self, records: FlightRecord, age: int) -> FlightRecord:
        groups = {(age, group, id(ranks)): group for group, ranks in records.members.items()}
        untold = {group: records.members[group] for key, group in groups.items() if key not in self._groups_told}
        self._groups_told.update(groups)
        records = replace(records, members=untold)
        return records if untold else self._without_members.setdefault(id(records.collectives), records)

    def _open(self, parts: tuple[Raw, ...]) -> None:
        self._parts, self._histories, self._without_members = [bytes(part) for part in parts], {}, {}
        if self._remembered > MAX_REMEMBERED_BYTES:
            self._known.clear()
            self._groups_told.clear()
            self._remembered = 0

    def _part(self, place: int, kind: Any) -> Any:
        if not 0 <= place < len(self._parts):
            raise ValueError(f"there is no part {place}")
        key = kind, self._parts[place]
        if (part := self._known.get(key)) is None:
            part = msgspec.json.decode(key[1], type=kind)
            part = self._known[key] = from_strides(part) if kind is Strides else part
            self._remembered += len(key[1])
        return part
