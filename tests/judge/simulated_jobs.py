"""Seeded jobs as series of samples, for the real judge. scripts/benchmark false-stops runs these at length."""

import random
from typing import NamedTuple

from supervise.judge.stall import Watch, judge
from supervise.model.decision import Action
from supervise.model.gpus import GpuActivity, GpuReading
from supervise.model.policy import Policy
from supervise.model.sample import Look, RankSample, Sample, Work

TICK = 5.0  # near the longest interval that the judge credits
RANKS = 3
MINUTE, HOUR = 60, 3600
ASLEEP, POLLING, COMPUTING, WRITING = Work(0.0, 0.0), Work(0.05, 2e3), Work(1.0, 0.0), Work(0.02, 5e6)
UNREAD = Work()
WORKS = Look(waiting=False)
COUNTING = Work(0.0, 0.0, counts=1)
TIMEOUTS = (10 * MINUTE, 30 * MINUTE, 2 * HOUR)  # NCCL's, gloo's, and one that the job sets


class Phase(NamedTuple):
    """Rank 0 does its own thing; the others do the same, or wait for it."""

    name: str
    seconds: float
    own: Work = ASLEEP
    children: Work = ASLEEP
    others_wait: bool = True
    gpu: GpuActivity = GpuActivity.IDLE
    step_seconds: tuple[float, float] | None = None
    joined: bool = True
    suspended: bool = False
    timeout: float = 30 * MINUTE  # of the call that the others wait in


def start_up(rng):
    return [
        Phase("imports", rng.uniform(10, 5 * MINUTE), COMPUTING, others_wait=False, joined=False),
        Phase("download", rng.uniform(0, HOUR), WRITING, joined=False),
        Phase("rendezvous", rng.uniform(0, 15 * MINUTE), POLLING, joined=False),
    ]


def training(rng):
    slowest = rng.choice((0.5, 3, 20, 2 * MINUTE))
    seconds = rng.uniform(5 * MINUTE, HOUR)
    return Phase("uneven steps", seconds, COMPUTING, ASLEEP, False, GpuActivity.WORKING, (slowest / 10, slowest))


def interlude(rng):
    """Anything that the job survives without supervise: a wait may last until just before its call times out."""
    timeout = rng.choice(TIMEOUTS)
    wait = rng.uniform(10, timeout - 10)
    return rng.choice(
        (
            Phase("compile", wait, children=COMPUTING, timeout=timeout),
            Phase("evaluation on one rank", wait, COMPUTING, timeout=timeout),
            Phase("evaluation on the GPU", wait, gpu=GpuActivity.WORKING, timeout=timeout),
            Phase("evaluation on all ranks", rng.uniform(30, 3 * HOUR), COMPUTING, others_wait=False),
            Phase("evaluation by a service", rng.uniform(30, 3 * HOUR), COUNTING, others_wait=False),
            Phase("save", wait, WRITING, timeout=timeout),
            Phase("pipeline bubble", rng.uniform(5, 4 * MINUTE), COMPUTING),
            Phase("silent wait on one rank", wait, POLLING, timeout=timeout),
            Phase("silent wait on all ranks", rng.uniform(5, 29 * MINUTE), POLLING, others_wait=False),
            Phase("ranks stopped", rng.uniform(MINUTE, 2 * HOUR), suspended=True),
            Phase("machine asleep", rng.uniform(MINUTE, 8 * HOUR)),
            Phase("readings missing", rng.uniform(MINUTE, 20 * MINUTE), UNREAD, gpu=GpuActivity.UNKNOWN),
        )
    )


def healthy_job(rng, hours):
    phases = start_up(rng)
    while sum(phase.seconds for phase in phases) < hours * HOUR:
        phases += [training(rng), interlude(rng)]
    return [*phases, training(rng)]


def hang(rng):
    return rng.choice(
        (
            Phase("asleep", 4 * HOUR),
            Phase("polling", 4 * HOUR, POLLING, gpu=GpuActivity.SPINNING),
            Phase("spinning", 4 * HOUR, COMPUTING),
            Phase("spinning worker", 4 * HOUR, children=COMPUTING),
            Phase("all asleep", 4 * HOUR, others_wait=False),
        )
    )


class Result(NamedTuple):
    hours: float  # watched
    stopped_in: str | None = None
    after: float = 0.0  # seconds into that phase


def play(phases, seed, policy=Policy()):  # noqa: B008
    rng, watch = random.Random(seed), Watch()
    waiter = COMPUTING if rng.random() < 0.5 else POLLING  # under NCCL a waiter spins
    prints_steps, has_gpus = rng.random() < 0.7, rng.random() < 0.7
    now = watched = 0.0
    step = 0
    for phase in phases:
        if phase.name == "machine asleep":
            now += phase.seconds
            continue
        gpus = (GpuReading("GPU-0", 0, phase.gpu, been_busy=step > 0),) if has_gpus else ()
        if phase.gpu is GpuActivity.WORKING and not has_gpus:
            phase = phase._replace(own=COMPUTING)
        began = step_due = now
        while now < began + phase.seconds:
            now, watched = now + TICK, watched + TICK
            if phase.step_seconds and now >= step_due:
                step, step_due = step + 1, now + rng.uniform(*phase.step_seconds)
            shown = step if prints_steps and step else None
            ranks = _ranks(phase, waiter, step, unread=rng.random() < 0.01, waited=now - began - TICK)
            sample = Sample(
                now, 0, 0, ranks, RANKS, ASLEEP, gpus, shown, advances=shown or 0, suspended=phase.suspended
            )
            watch, decision = judge(watch, sample, policy)
            if decision.action is Action.END:
                return Result(watched / HOUR, phase.name, now - began)
    return Result(watched / HOUR)


def _ranks(phase, waiter, step, unread, waited):
    looked = waited > 0
    timeout = phase.timeout if phase.joined and not phase.suspended else None
    waits = Look(True, still_for=waited, blocked=True, timeout=timeout, timeout_in=timeout and timeout - waited)
    count = step + 1 if phase.joined else None
    works = WORKS if looked and not phase.step_seconds else None
    first = RankSample(
        0, 1, "", "S", False, phase.joined, None, count, UNREAD if unread else phase.own, phase.children, works
    )
    own, look = (waiter, waits if looked else None) if phase.others_wait else (phase.own, works)
    rest = (RankSample(n, n + 1, "", "S", False, phase.joined, None, count, own, ASLEEP, look) for n in range(1, RANKS))
    return (first, *rest)
