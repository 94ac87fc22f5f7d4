"""Turns the latest sample into a row for each rank."""

from supervise.judge.life import is_suspended
from supervise.model.decision import Action, Decision
from supervise.model.gpus import GpuActivity, GpuReading
from supervise.model.sample import RankSample, Sample
from supervise.model.status import RankStatus

_BUSY_CORES = 0.1
_BUSY_BYTES = 50_000


class Movement:
    """When each rank's own counters last changed."""

    def __init__(self) -> None:
        self._life = (-1, -1)
        self._seen: dict[int, tuple[int | None, int | None, float]] = {}

    def note(self, sample: Sample) -> None:
        if self._life != (sample.attempt, sample.generation):
            self._life, self._seen = (sample.attempt, sample.generation), {}
        for rank in sample.ranks:
            if self._seen.get(rank.rank, (None, None))[:2] != (rank.step, rank.collectives):
                self._seen[rank.rank] = (rank.step, rank.collectives, sample.time)

    def since(self, rank: int, now: float) -> float | None:
        seen = self._seen.get(rank)
        return round(max(now - seen[2], 0), 1) if seen else None


def phase_of(sample: Sample, decision: Decision, dump_after: float) -> str:
    if decision.action is Action.END:
        return "stopping"
    if is_suspended(sample):
        return "suspended"
    if decision.starting:
        return "starting"
    return "stalled" if decision.stalled_for >= dump_after else "running"


def rank_rows(sample: Sample, phase: str, movement: Movement) -> tuple[RankStatus, ...]:
    gpus: dict[int, tuple[GpuReading, ...]] = {}
    for gpu in sample.gpus:
        for number in gpu.ranks:
            gpus[number] = (*gpus.get(number, ()), gpu)
    ranks = sorted(sample.ranks, key=lambda rank: rank.rank)
    return tuple(_row(rank, gpus.get(rank.rank, ()), phase, movement.since(rank.rank, sample.time)) for rank in ranks)


def _row(rank: RankSample, gpus: tuple[GpuReading, ...], phase: str, since: float | None) -> RankStatus:
    cores = [work.cpu for work in (rank.own, rank.children) if work.cpu is not None]
    watts = [gpu.watts for gpu in gpus if gpu.watts is not None]
    memory = [gpu.memory_used for gpu in gpus if gpu.memory_used is not None]
    return RankStatus(
        rank=rank.rank,
        host=rank.host,
        pid=rank.pid,
        state=_state(rank, gpus, phase),
        step=rank.step,
        since_progress=since,
        collectives=rank.collectives,
        cpu=round(sum(cores), 2) if cores else None,
        gpus=tuple(gpu.index for gpu in gpus),
        gpu_utilisation=max((gpu.utilisation for gpu in gpus if gpu.utilisation is not None), default=None),
        gpu_watts=round(sum(watts), 1) if watts else None,
        gpu_memory=sum(memory) if memory else None,
    )


def _state(rank: RankSample, gpus: tuple[GpuReading, ...], phase: str) -> str:
    if rank.gone:
        return "exited"
    if rank.look and rank.look.in_debugger:
        return "debugger"
    if rank.state in ("T", "t"):
        return "stopped"
    if rank.look and rank.look.waiting:
        return "waiting"
    if phase in ("starting", "running") or (phase == "stopping" and not rank.look):
        return "starting" if phase == "starting" else "running"
    works = (rank.own, rank.children)
    busy = any((work.cpu or 0) >= _BUSY_CORES or (work.data or 0) >= _BUSY_BYTES for work in works)
    if busy or any(gpu.activity is GpuActivity.WORKING for gpu in gpus):
        return "busy"
    return "unknown" if rank.own.cpu is None else "idle"
