"""When to look at a stalled job's stacks, and what a series of looks says about one rank."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from supervise.judge.clocks import dump_limit, shortest_timeout
from supervise.judge.life import CPU_FLOOR
from supervise.model.collectives import Collective, Records
from supervise.model.gpus import GpuActivity
from supervise.model.policy import Policy
from supervise.model.record import Record
from supervise.model.sample import Look, Sample
from supervise.model.stacks import Snapshot
from supervise.stacks import waiting

# Dumping the recorder queries CUDA events, which may break a graph capture: only a rank that stands still is asked.
_STILL_BEFORE_RECORDS = 1.9
_UNFINISHED_KEPT, _FINISHED_KEPT = 16, 4
_USUAL_IMPORTS = 10.0
_LATELY = 3.0


def first_look_after(policy: Policy, usual_gap: float) -> float:
    """Late enough to leave ordinary steps alone, and soon enough to prove a deadlock within 20 s."""
    return min(max(2 * usual_gap, 4.0), 7.0, dump_limit(policy) / 2)


def next_look_after(policy: Policy, stalled: float) -> float:
    return min(max(stalled / 8, 2.5), 30.0, shortest_timeout(policy) / 5)


def lately(stalled: float) -> float:
    """Seconds within which a counter that rose still moves. A stall's first half holds late reports of earlier work."""
    return min(_LATELY, stalled / 2) if stalled else _LATELY


def is_importing(sample: Sample, stalled: float) -> bool:
    """Every rank is busy, and none has met another or made a step: a look would only slow the start."""
    busy_alone = all(not rank.joined and (rank.own.cpu or 0) >= CPU_FLOOR for rank in sample.ranks)
    return stalled < _USUAL_IMPORTS and sample.step is None and busy_alone


class Sight(Record, frozen=True):
    """One rank, over the looks of one stall."""

    snapshot: Snapshot
    time: float
    still_since: float
    records: Records | None = None
    records_since: float = 0.0
    records_time: float = 0.0
    call_timeout: float | None = None  # as the probe read it from the call's arguments


def see(before: Sight | None, snapshot: Snapshot, now: float) -> Sight:
    if before is None or not waiting.same_place(before.snapshot, snapshot):
        return Sight(snapshot, now, now)
    return replace(before, snapshot=snapshot, time=now)


def may_dump_records(sight: Sight) -> bool:
    return sight.time - sight.still_since >= _STILL_BEFORE_RECORDS and not waiting.in_graph_capture(sight.snapshot)


def add_records(sight: Sight, summary: Records, now: float) -> Sight:
    since = sight.records_since if summary == sight.records else now
    return replace(sight, records=summary, records_since=since, records_time=now)


def summarise(records: Records) -> Records:
    """The oldest unfinished and the newest few collectives of each group that still exists."""
    series: dict[tuple[str, str, bool], list[Collective]] = {}
    for entry in records.collectives:
        entries = series.setdefault((entry.backend, entry.group, entry.point_to_point), [])
        if entries and entry.sequence < entries[-1].sequence:  # the name was given to a new group
            entries.clear()
        entries.append(entry)
    kept: list[Collective] = []
    for (_, group, _), entries in series.items():
        if group in records.members:
            older, newest = entries[:-_FINISHED_KEPT], entries[-_FINISHED_KEPT:]
            kept += [entry for entry in older if not entry.finished][:_UNFINISHED_KEPT] + newest
    open_groups = {entry.group for entry in kept if not entry.finished}
    return Records(tuple(kept), {name: ranks for name, ranks in records.members.items() if name in open_groups})


def parting_look(counters: dict[str, int]) -> Look:
    """For a rank that has ended: the most that it can have issued in each group."""
    issued = tuple(Collective("", group, count, "", finished=True) for group, count in counters.items())
    return Look(waiting=False, records=Records(issued))


def gpu_activity(rank: int, sample: Sample) -> GpuActivity | None:
    """What the rank's GPU does or, where NVML does not say whose GPU is whose, what they all do."""
    own = [gpu for gpu in sample.gpus if rank in gpu.ranks]
    gpus = own or sample.gpus
    if not any(gpu.been_busy for gpu in gpus):
        return None
    activities = {gpu.activity for gpu in gpus}
    shared = any(len(gpu.ranks) > 1 for gpu in own) if own else len(gpus) < len(sample.ranks)
    if shared and activities != {GpuActivity.IDLE}:
        return GpuActivity.UNKNOWN  # the kernel may be another rank's
    if GpuActivity.WORKING in activities:
        return GpuActivity.WORKING
    return activities.pop() if len(activities) == 1 else GpuActivity.UNKNOWN


def conclude(sight: Sight, gpu: GpuActivity | None, has_peers: bool) -> Look:
    """`gpu` is what the rank's GPU does; None if it has none."""
    snapshot, records = sight.snapshot, sight.records
    still_for = sight.time - sight.still_since
    unfinished = [entry for entry in records.collectives if not entry.finished] if records else []
    computing = any(thread.active is not False for thread in waiting.training_threads(snapshot))
    if waiting.waits_for_peers(snapshot):
        waits = True
    elif not has_peers or not still_for or gpu is GpuActivity.WORKING:
        waits = False
    elif unfinished:
        waits = True
    elif gpu is GpuActivity.SPINNING:
        # Graph replays and custom kernels leave no record. But a rank that sleeps is not waiting for its GPU.
        waits = computing or waiting.in_backward(snapshot) or waiting.in_device_sync(snapshot)
    elif records and records.collectives:
        waits = False
    else:
        # With no records to go by: in backward, and no thread computes gradients.
        waits = waiting.in_backward(snapshot) and (gpu is GpuActivity.IDLE or not (computing or gpu))
    syncs_on_nccl = waiting.in_device_sync(snapshot) and any(entry.backend == "nccl" for entry in unfinished)
    records_still_for = sight.records_time - sight.records_since
    timeout = _timeout(unfinished, sight.call_timeout) if waits else None
    return Look(
        waiting=waits,
        in_collective=waiting.in_collective(snapshot) or syncs_on_nccl,
        in_debugger=waiting.in_debugger(snapshot),
        still_for=round(still_for, 1),
        records=records,
        records_still_for=round(records_still_for, 1),
        blocked=waiting.waits_for_peers(snapshot) or syncs_on_nccl or (waits and waiting.in_backward(snapshot)),
        free_thread=waiting.has_free_thread(snapshot),
        awaits_threads=waiting.awaits_threads(snapshot),
        open_collectives=_open_collectives(unfinished, records.members) if records else (),
        timeout=timeout,
        timeout_in=timeout and round(timeout - (records_still_for if records else still_for), 1),
    )


def _timeout(unfinished: Sequence[Collective], of_call: float | None) -> float | None:
    """NCCL's watchdog ends the job when any operation times out; gloo raises only in the call that waits for it."""
    stated = [(entry.backend == "nccl", entry.timeout_seconds) for entry in unfinished if entry.timeout_seconds]
    if watched := [timeout for on_nccl, timeout in stated if on_nccl]:
        return max(min(watched), of_call or 0)
    return of_call or max((timeout for _, timeout in stated), default=None)


def _open_collectives(
    unfinished: Sequence[Collective], members: Mapping[str, Sequence[int]]
) -> tuple[tuple[str, int], ...]:
    oldest = {(entry.backend, entry.group): entry for entry in reversed(unfinished) if not entry.point_to_point}
    return tuple(
        (f"{backend} {group} {entry.sequence}", len(members.get(group, ())))
        for (backend, group), entry in oldest.items()
    )
