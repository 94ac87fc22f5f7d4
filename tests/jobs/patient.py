"""Ranks that keep each other waiting in ways that the job allows. Each phase lasts until the test ends it."""

import datetime
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist


def phase(name, wait):
    for _ in range(3):
        dist.all_reduce(torch.ones(1))
    print("begins", name, flush=True)
    if dist.get_rank() == 0:
        pause(name)
    wait()


def pause(name):
    while not Path(name).exists():
        time.sleep(0.2)


def save_in_the_background():
    pause("thread")
    dist.barrier(side)


def minutes(count):
    return datetime.timedelta(minutes=count)


dist.init_process_group("gloo", timeout=minutes(50))
side = dist.new_group(timeout=minutes(100))
phase("world", dist.barrier)
phase("side", lambda: dist.send(torch.ones(1), 1, side) if dist.get_rank() == 0 else dist.recv(torch.ones(1), 0, side))
phase("call", lambda: dist.monitored_barrier(timeout=minutes(80)))

dist.barrier(side)
print("begins thread", flush=True)
if dist.get_rank() == 0:
    threading.Thread(target=save_in_the_background).start()
else:
    dist.barrier(side)
dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
