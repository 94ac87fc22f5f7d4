"""Seeded jobs as series of samples, for the real classifiers and judge. scripts/benchmark false-stops runs many."""

import random
from typing import NamedTuple

from supervise.judge.classify import classify
from supervise.judge.stall import JudgeState, judge
from supervise.model.collectives import Collective, FlightRecord
from supervise.model.decision import Action
from supervise.model.gpus import GpuActivity, GpuReading, PowerBaseline
from supervise.model.policy import Policy
from supervise.model.sample import RankSample, Sample, WaitState, Work
from supervise.model.stacks import Frame, Thread

TICK = 5.0  # near the longest interval that the judge credits
RANKS = 3
MINUTE, HOUR = 60, 3600
ASLEEP, POLLING, COMPUTING, WRITING = Work(0.0, 0.0), Work(0.05, 2e3), Work(1.0, 0.0), Work(0.02, 5e6)
UNREAD = Work()
COUNTING = Work(0.0, 0.0, counts=1)
TIMEOUTS = (10 * MINUTE, 30 * MINUTE, 2 * HOUR)  # NCCL's, gloo's, and one that the job sets
# Utilisation, memory utilisation and watts, as the driver reads them.
READINGS = {
    GpuActivity.IDLE: {"utilisation": 0, "memory_utilisation": 0, "watts": 75.0},
    GpuActivity.WORKING: {"utilisation": 98, "memory_utilisation": 45, "watts": 610.0},
    GpuActivity.SPINNING: {"utilisation": 100, "memory_utilisation": 0, "watts": 130.0},
    GpuActivity.UNKNOWN: {},
}
BASELINE = PowerBaseline(700, 75, 610)


def stack(*frames, active=True):
    return (Thread((*frames, Frame("main", "/job/train.py", 40)), "MainThread", 1, active),)


C10D = "/env/torch/distributed/distributed_c10d.py"
BACKWARD = Frame("_engine_run_backward", "/env/torch/autograd/graph.py", 825)
ELSEWHERE = stack(Frame("interlude", "/job/train.py", 70))
IN_RENDEZVOUS = stack(Frame("init_process_group", C10D, 1700), active=False)
# gloo blocks in the call or in backward; with NCCL the host runs ahead, and spins in the user's own code.
GLOO_WAITS = (stack(Frame("all_reduce", C10D, 2900), active=False), stack(BACKWARD, active=False))
NCCL_WAITS = (stack(Frame("log_loss", "/job/train.py", 55)), stack(BACKWARD, active=False))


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
    rng, state = random.Random(seed), JudgeState()
    prints_steps, has_gpus = rng.random() < 0.7, rng.random() < 0.7
    backend, waiter = ("nccl", COMPUTING) if has_gpus else ("gloo", POLLING)
    now = watched = 0.0
    step = 0
    for phase in phases:
        if phase.name == "machine asleep":
            now += phase.seconds
            continue
        gpus = _gpus(phase, been_busy=step > 0) if has_gpus else ()
        waits_at = rng.choice(NCCL_WAITS if has_gpus else GLOO_WAITS) if phase.joined else IN_RENDEZVOUS
        seen = _stalled_ranks(phase, backend, waits_at, step)
        if phase.gpu is GpuActivity.WORKING and not has_gpus:
            phase = phase._replace(own=COMPUTING)
        began = step_due = now
        while now < began + phase.seconds:
            now, watched = now + TICK, watched + TICK
            if phase.step_seconds and now >= step_due:
                step, step_due = step + 1, now + rng.uniform(*phase.step_seconds)
            shown = step if prints_steps and step else None
            ranks = _ranks(phase, waiter, seen, step, unread=rng.random() < 0.01, waited=now - began - TICK)
            sample = Sample(
                now, 0, 0, ranks, RANKS, ASLEEP, gpus, shown, advances=shown or 0, suspended=phase.suspended
            )
            state, decision = judge(state, classify(sample), policy)
            if decision.action is Action.END:
                return Result(watched / HOUR, phase.name, now - began)
    return Result(watched / HOUR)


def _gpus(phase, been_busy):
    peers = GpuActivity.SPINNING if phase.others_wait and phase.joined else phase.gpu
    return tuple(
        GpuReading(f"GPU-{n}", n, been_busy=been_busy, ranks=(n,), baseline=BASELINE, **READINGS[activity])
        for n, activity in enumerate([phase.gpu] + [peers] * (RANKS - 1))
    )


def _stalled_ranks(phase, backend, waits_at, step):
    """The stacks and the Flight Recorder of a rank that is elsewhere, and of one that waits."""
    done = Collective(backend, "0", step, "all_reduce", finished=True, timeout_seconds=phase.timeout)
    issued = Collective(backend, "0", step + 1, "all_reduce", finished=False, timeout_seconds=phase.timeout)
    if not phase.joined or phase.suspended:
        return (ELSEWHERE, None), (waits_at, None)
    return (ELSEWHERE, FlightRecord((done,))), (waits_at, FlightRecord((done, issued), {"0": tuple(range(RANKS))}))


def _ranks(phase, waiter, seen, step, unread, waited):
    works, waits = (
        WaitState(False, stacks=stacks, still_for=waited, records=records, records_still_for=waited)
        if waited > 0 and not phase.step_seconds
        else None
        for stacks, records in seen
    )
    count = step + 1 if phase.joined else None
    first = RankSample(
        0, 1, "", "S", False, phase.joined, None, count, UNREAD if unread else phase.own, phase.children, works
    )
    own, look = (waiter, waits) if phase.others_wait else (phase.own, works)
    rest = (RankSample(n, n + 1, "", "S", False, phase.joined, None, count, own, ASLEEP, look) for n in range(1, RANKS))
    return (first, *rest)
