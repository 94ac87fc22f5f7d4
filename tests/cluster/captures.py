"""Samples and captures of a large made-up job, in which one rank sleeps while the others wait for it."""

import functools
import random

from supervise.model.capture import Capture, LogText, Process, ProcessCapture, Role, Trigger
from supervise.model.collectives import Collective, FlightRecord
from supervise.model.gpus import GpuActivity, GpuReading
from supervise.model.sample import RankSample, Sample, WaitState, Work
from supervise.model.stacks import Frame, Thread

RANKS_PER_NODE = 8
WORKERS_PER_RANK = 2
STUCK_AT = 1204
TORCH = "/opt/venv/lib/python3.11/site-packages/torch"

_LOOP = (
    *(
        frame
        for depth in range(12)
        for frame in (
            Frame("forward", f"/srv/model/layers_{depth}.py", 40 + depth),
            Frame("_call_impl", f"{TORCH}/nn/modules/module.py", 1790),
            Frame("_wrapped_call_impl", f"{TORCH}/nn/modules/module.py", 1779),
        )
    ),
    Frame("train", "/srv/train.py", 410),
    Frame("<module>", "/srv/train.py", 500),
)
WAITING = (Frame("all_reduce", f"{TORCH}/distributed/distributed_c10d.py", 3007), *_LOOP)
ASLEEP = (Frame("wait_for_upload", "/srv/upload.py", 12), *_LOOP)
_IDLE = (Frame("wait", "/usr/lib/python3.11/threading.py", 324), Frame("run", "/usr/lib/python3.11/threading.py", 975))
_WORKER = (
    Frame("get", "/usr/lib/python3.11/multiprocessing/queues.py", 113),
    Frame("_worker_loop", f"{TORCH}/utils/data/_utils/worker.py", 315),
)


def ranks_of(node):
    return range(node * RANKS_PER_NODE, (node + 1) * RANKS_PER_NODE)


@functools.cache
def _group(*span):
    return tuple(range(*span))


def records_of(rank, nnodes, waiting, history):
    """The world group, which is stuck, and the node's own tensor-parallel group."""
    node = rank // RANKS_PER_NODE
    issued = [("0", number) for number in range(STUCK_AT - history, STUCK_AT)] + [(f"{node + 1}", 9000)]
    collectives = [_all_reduce(group, number, True) for group, number in issued]
    collectives += [_all_reduce("0", STUCK_AT, False)] * waiting
    own = ranks_of(node)
    return FlightRecord(
        tuple(collectives), {"0": _group(nnodes * RANKS_PER_NODE), f"{node + 1}": _group(own[0], own.stop)}
    )


@functools.cache
def _all_reduce(group, number, finished):
    sizes = ((4096, 4096),)
    return Collective(
        "nccl", group, number, "all_reduce", finished, sizes, sizes, ("BFloat16",), False, 1800.0, WAITING
    )


def sample_of(node, nnodes, time, step, culprit=None, stalled=0.0):
    ranks, gpus = [], []
    for index, rank in enumerate(ranks_of(node)):
        waiting = rank != culprit
        look = (
            WaitState(
                waiting,
                waiting,
                still_for=stalled,
                records=records_of(rank, nnodes, waiting, 1),
                records_still_for=stalled,
            )
            if stalled
            else None
        )
        own = Work(0.98 * waiting, 0.0 if stalled else 2e6)
        ranks.append(RankSample(rank, 4000 + index, "", "R", False, True, step, 40 * step, own, Work(0.0, 0.0), look))
        activity = GpuActivity.SPINNING if stalled else GpuActivity.WORKING
        gpus.append(GpuReading(f"GPU-{rank:036x}", index, activity, True, 100, 40, 512.5, 70 << 30, (rank,)))
    world_size = nnodes * RANKS_PER_NODE
    return Sample(
        time, 0, 0, tuple(ranks), world_size, Work(0.0, 0.0), tuple(gpus), step, step, collective_timeout=1800
    )


def capture_of(node, nnodes, culprit, history=20):
    processes, logs, chance = [], [], random.Random(node)
    for index, rank in enumerate(ranks_of(node)):
        pid, waiting = 4000 + 100 * index, rank != culprit
        main = Thread(WAITING if waiting else ASLEEP, "MainThread", pid, waiting)
        threads = (main, Thread(_IDLE, "QueueFeederThread", pid + 20), Thread(_IDLE, "Thread-1", pid + 21))
        environment = {"RANK": str(rank), "LOCAL_RANK": str(index), "NCCL_DEBUG": "WARN"}
        process = Process(pid, 77, 3999, "python", Role.RANK, rank, index, ("python", "train.py"), environment)
        records = records_of(rank, nnodes, waiting, history)
        processes.append(ProcessCapture(process, "S", False, "", 0.0, True, waiting, 30, (threads,) * 2, (), records))
        for worker in range(pid + 1, pid + 1 + WORKERS_PER_RANK):
            process = Process(worker, 78, pid, "pt_data_worker", Role.WORKER, rank, index)
            processes.append(ProcessCapture(process, "S", snapshots=((Thread(_WORKER, "MainThread", worker),),)))
        text = "".join(f"[rank{rank}] step {step} loss {chance.random():.5f}\n" for step in range(200))
        logs.append(LogText(f"logs/rank-{rank}.log", text, rank))
    world_size = nnodes * RANKS_PER_NODE
    return Capture(
        Trigger.HANG, f"host-{node}", node, world_size=world_size, processes=tuple(processes), logs=tuple(logs)
    )
