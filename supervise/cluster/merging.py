"""Many samples as one: a node's last few for its digest, and all nodes' for the judge."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TypeVar

from msgspec.structs import replace

from supervise.judge.life import CPU_FLOOR, DATA_FLOOR
from supervise.model.gpus import GpuReading
from supervise.model.sample import Sample, Work

Number = TypeVar("Number", int, float)

IDLE = Work(0.0, 0.0)
BUSY = Work(1.0, 0.0)


def merge_nodes(samples: Sequence[Sample]) -> Sample:
    """The whole job, at the first sample's time and attempt."""
    signals = [sample.user_signal for sample in samples if sample.user_signal is not None]
    return Sample(
        time=samples[0].time,
        attempt=samples[0].attempt,
        generation=sum(sample.generation for sample in samples),
        ranks=tuple(chain.from_iterable(sample.ranks for sample in samples)),
        world_size=_highest(sample.world_size for sample in samples),
        others=_busiest([sample.others for sample in samples]),
        gpus=_each_gpu_once(samples),
        step=_highest(sample.step for sample in samples),
        advances=sum(sample.advances for sample in samples),
        output=sum(sample.output for sample in samples),
        user_signal=sum(signals) if signals else None,
        collective_timeout=_highest(sample.collective_timeout for sample in samples),
        shortest_timeout=min(filter(None, (sample.shortest_timeout for sample in samples)), default=None),
        training=any(sample.training for sample in samples),
        blind=any(sample.blind for sample in samples),
        suspended=any(sample.suspended for sample in samples),
        snoozed=any(sample.snoozed for sample in samples),
        output_blocked=any(sample.output_blocked for sample in samples),
        stop_signal=next((sample.stop_signal for sample in samples if sample.stop_signal), None),
    )


def hold_peaks(samples: Sequence[Sample]) -> Sample:
    """The last sample with the most work that any of them saw, so that a digest overwritten unread hides no life."""
    ranks = {rank.pid: rank for rank in samples[-1].ranks}
    for earlier in chain.from_iterable(sample.ranks for sample in samples[:-1]):
        if rank := ranks.get(earlier.pid):
            own, children = _busiest([rank.own, earlier.own]), _busiest([rank.children, earlier.children])
            ranks[rank.pid] = replace(rank, own=own, children=children)
    return replace(
        samples[-1],
        ranks=tuple(ranks[rank.pid] if not rank.gone else rank for rank in samples[-1].ranks),
        others=_busiest([sample.others for sample in samples]),
        suspended=any(sample.suspended for sample in samples),
        output_blocked=any(sample.output_blocked for sample in samples),
    )


def as_if_stopped(sample: Sample) -> Sample:
    """Stands in for a node that fell silent just as the job stopped moving."""
    ranks = tuple(replace(rank, own=IDLE, children=IDLE, look=None) for rank in sample.ranks)
    return replace(
        sample, ranks=ranks, others=IDLE, gpus=(), blind=False, suspended=False, snoozed=False, output_blocked=False
    )


def as_last_seen(sample: Sample) -> Sample:
    """Stands in for a node that fell silent during a lull, and may be the one at work."""
    return replace(sample, blind=False, snoozed=False, output_blocked=False)


def _highest(values: Iterable[Number | None]) -> Number | None:
    return max((value for value in values if value is not None), default=None)


def _busiest(works: Sequence[Work]) -> Work:
    cpus, rates = [work.cpu for work in works], [work.data for work in works]
    counts, side_counts = max(work.counts for work in works), max(work.side_counts for work in works)
    return Work(_life_or_unknown(cpus, CPU_FLOOR), _life_or_unknown(rates, DATA_FLOOR), counts, side_counts)


def _life_or_unknown(readings: Sequence[float | None], floor: float) -> float | None:
    """An idle reading must not stand for one that could not be taken."""
    highest = _highest(readings) or 0.0
    return None if highest < floor and None in readings else highest


def _each_gpu_once(samples: Sequence[Sample]) -> tuple[GpuReading, ...]:
    """Supervisors that share a host may all see the same GPUs; the one with ranks on it knows most."""
    gpus: dict[tuple[str, str], GpuReading] = {}
    for sample in samples:
        for gpu in sample.gpus:
            if gpu.ranks or (gpu.host, gpu.uuid) not in gpus:
                gpus[gpu.host, gpu.uuid] = gpu
    return tuple(gpus.values())
