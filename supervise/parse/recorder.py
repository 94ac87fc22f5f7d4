"""Flight Recorder dumps of NCCL and gloo, as JSON or as a pickle that is never executed."""

import re
from typing import Any

import msgspec

from supervise.model.collectives import Collective, FlightRecord
from supervise.model.stacks import Frame
from supervise.parse.operations import POINT_TO_POINT
from supervise.parse.pickles import outline


class _Frame(msgspec.Struct):
    name: str = ""
    filename: str = ""
    line: int = 0


class _Entry(msgspec.Struct):
    profiling_name: str
    process_group: tuple[str, ...] | str | None = None
    pg_id: int = 0
    collective_seq_id: int | None = None
    seq_id: int = 0  # before torch 2.4
    state: str = ""
    retired: bool = False
    is_p2p: bool = False
    input_sizes: tuple[tuple[int, ...], ...] = ()
    output_sizes: tuple[tuple[int, ...], ...] = ()
    input_dtypes: tuple[str, ...] = ()
    timeout_ms: int | None = None
    frames: tuple[_Frame, ...] = ()


class _Group(msgspec.Struct):
    ranks: str | tuple[int, ...] = ""


class _Dump(msgspec.Struct):
    version: str
    entries: tuple[_Entry, ...] = ()
    pg_config: dict[Any, _Group] = {}


def read_records(data: bytes) -> FlightRecord:
    try:
        if data.startswith(b"\x80"):
            plain = outline(data, plain=True).value
            if isinstance(plain, list) and plain:  # torch 2.2 wrote the entries alone
                plain = {"version": "", "entries": plain}
            dump = msgspec.convert(plain, _Dump, strict=False)
        else:
            dump = msgspec.json.decode(data, type=_Dump, strict=False)
    except (msgspec.MsgspecError, RecursionError, ValueError) as error:
        raise ValueError(f"not a Flight Recorder dump: {error}") from None
    members = {str(name): ranks for name, group in dump.pg_config.items() if name != "" and (ranks := _members(group))}
    collectives = [_collective(entry) for entry in dump.entries]
    return FlightRecord(_close_batches(collectives), members)


def _members(group: _Group) -> tuple[int, ...]:
    if isinstance(group.ranks, str):
        return tuple(int(rank) for rank in re.findall(r"\d{1,9}", group.ranks))
    return group.ranks


def _collective(entry: _Entry) -> Collective:
    backend, _, name = entry.profiling_name.partition(":")
    operation = name.partition(" ")[0]
    group = entry.process_group or str(entry.pg_id)
    return Collective(
        backend=backend,
        group=group if isinstance(group, str) else group[0],
        sequence=entry.seq_id if entry.collective_seq_id is None else entry.collective_seq_id,
        operation=operation,
        finished=entry.retired or entry.state == "completed",  # gloo never updates `state`
        input_sizes=entry.input_sizes,
        output_sizes=entry.output_sizes,
        dtypes=entry.input_dtypes,
        point_to_point=entry.is_p2p or operation.startswith(POINT_TO_POINT),
        timeout_seconds=entry.timeout_ms / 1000 if entry.timeout_ms and entry.timeout_ms < 1 << 63 else None,
        frames=tuple(Frame(frame.name, frame.filename, frame.line) for frame in entry.frames),
    )


def _close_batches(collectives: list[Collective]) -> tuple[Collective, ...]:
    """Operations inside an NCCL batch stay "scheduled" for ever; only its closing `coalesced` entry counts."""
    kept: list[Collective] = []
    for entry in collectives:
        if entry.operation.endswith("coalesced"):  # an uneven all_gather is closed by ALLGATHER_coalesced
            batch: list[Collective] = []
            while kept and _in_batch(kept[-1], entry):
                batch.append(kept.pop())
            point_to_point = entry.point_to_point or any(part.point_to_point for part in batch)
            entry = msgspec.structs.replace(entry, point_to_point=point_to_point)
        kept.append(entry)
    return tuple(kept)


def _in_batch(part: Collective, closing: Collective) -> bool:
    same_place = (part.backend, part.group) == (closing.backend, closing.group)
    if not same_place or part.finished or part.operation.endswith("coalesced"):
        return False
    return part.point_to_point or (part.sequence == closing.sequence and not closing.point_to_point)
