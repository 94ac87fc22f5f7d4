"""Runs an all-reduce in each of some groups of devices at once, and prints how each went as a JSON list.

Arguments: the backend, the timeout in seconds, and the groups as JSON. torch is imported once and the ranks are
forked, before anything touches CUDA.
"""

from __future__ import annotations

import ctypes
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist

PR_SET_PDEATHSIG = 1
DEVICE_START_SECONDS = 90
# NCCL takes different paths for small and large messages.
SIZES = {"nccl": (1, 1 << 24), "gloo": (1, 1 << 16)}


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def run_rank(backend: str, group: list[int], rank: int, store: str, parent: Any) -> None:
    die_with_parent()
    try:
        device = torch.device("cuda", group[rank]) if backend == "nccl" else torch.device("cpu")
        if backend == "nccl":
            torch.cuda.set_device(device)
        torch.set_num_threads(1)
        tensors = [torch.full((size,), rank + 1.0, device=device) for size in SIZES[backend]]
        parent.send(("ready", ""))
        dist.init_process_group(backend, store=dist.FileStore(store, len(group)), rank=rank, world_size=len(group))
        for tensor in tensors:
            dist.all_reduce(tensor)
        right = all(bool((tensor == len(group) * (len(group) + 1) / 2).all()) for tensor in tensors)
        parent.send(("ok", "") if right else ("wrong", ""))
    except Exception as error:  # whatever it is, the doctor reports it
        parent.send(("error", f"device {group[rank]}: {' '.join(str(error).split())[-300:]}"))
    signal.pause()  # its peers may still be reading from it


def watch_ranks(groups: list[list[Any]], timeout: float) -> list[dict[str, str]]:
    """The timeout runs from the moment that the last device is ready."""
    states = {rank: ("starting", "") for group in groups for rank in group}
    deadline = time.monotonic() + DEVICE_START_SECONDS
    while True:
        results = [_result([states[rank] for rank in group]) for group in groups]
        open_groups = [group for index, group in enumerate(groups) if results[index]["outcome"] == "hung"]
        waited_for = [rank for group in open_groups for rank in group if states[rank][0] in ("starting", "ready")]
        if not waited_for or time.monotonic() >= deadline:
            return results
        spoken: list[Any] = multiprocessing.connection.wait(waited_for, deadline - time.monotonic())
        for rank in spoken:
            try:
                states[rank] = rank.recv()
            except EOFError:
                states[rank] = ("error", "a rank died")
            if states[rank][0] == "ready" and all(state != "starting" for state, _ in states.values()):
                deadline = time.monotonic() + timeout


def _result(states: list[tuple[str, str]]) -> dict[str, str]:
    for outcome, detail in states:
        if outcome in ("error", "wrong"):
            return {"outcome": outcome, "detail": detail}
    return {"outcome": "ok" if all(outcome == "ok" for outcome, _ in states) else "hung"}


def main() -> None:
    die_with_parent()
    backend, timeout, groups = sys.argv[1], float(sys.argv[2]), json.loads(sys.argv[3])
    fork = multiprocessing.get_context("fork")
    processes, pipes = [], []
    with tempfile.TemporaryDirectory(prefix="supervise-doctor-") as folder:
        for number, group in enumerate(groups):
            readers = []
            for rank in range(len(group)):
                reader, writer = fork.Pipe(duplex=False)
                store = os.path.join(folder, str(number))
                processes.append(fork.Process(target=run_rank, args=(backend, group, rank, store, writer)))
                processes[-1].start()
                writer.close()
                readers.append(reader)
            pipes.append(readers)
        results = watch_ranks(pipes, timeout)
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
    print("\n" + json.dumps(results), flush=True)


if __name__ == "__main__":
    main()
