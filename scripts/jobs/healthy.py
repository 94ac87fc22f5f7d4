"""A healthy DDP job made of everything that looks like a hang: healthy.py (--seconds S | --epochs N) --silence S.

The weights depend only on the number of epochs, so a run with --silence 0 must end with the same ones.
"""

import argparse
import hashlib
import multiprocessing
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEPS_AN_EPOCH = 20
RECORDER_ENTRIES = 2000  # the default size of torch's Flight Recorder
BURN = "import sys, time\nend = time.monotonic() + float(sys.argv[1])\nwhile time.monotonic() < end: pass"


def keep_at(work, seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        work()


def compute(seconds):
    matrix = torch.eye(64) + 1
    keep_at(matrix.inverse, seconds)


def evaluate_alone(actor, seconds):
    if dist.get_rank() == actor:
        compute(seconds)


def evaluate_together(_actor, seconds):
    compute(seconds)


def save_slowly(actor, seconds):
    """About 1 MB/s, with next to no CPU."""
    if dist.get_rank() == actor:
        with open("slow-save.bin", "wb", buffering=0) as file:
            keep_at(lambda: (file.write(bytes(200_000)), time.sleep(0.2)), seconds)


def compile_in_one_child(actor, seconds):
    if dist.get_rank() == actor:
        subprocess.run([sys.executable, "-c", BURN, str(seconds)], check=True)


def compile_in_brief_children(actor, seconds):
    """Most of them come and go between two looks at the process tree."""
    if dist.get_rank() == actor:
        keep_at(lambda: subprocess.run([sys.executable, "-c", BURN, "0.2"], check=True), seconds)


def pass_down_a_pipeline(_actor, seconds):
    rank, last, activation = dist.get_rank(), dist.get_world_size() - 1, torch.zeros(8)
    if rank > 0:
        dist.recv(activation, rank - 1)
    compute(seconds)
    if rank < last:
        dist.send(activation, rank + 1)


def overlap_a_collective(actor, seconds):
    """All but one have an unfinished collective while they work."""
    if dist.get_rank() == actor:
        compute(seconds)
    pending = dist.all_reduce(torch.zeros(8), async_op=True)
    compute(seconds / 2)
    pending.wait()


PHASES = [
    evaluate_alone,
    save_slowly,
    compile_in_one_child,
    pass_down_a_pipeline,
    evaluate_together,
    compile_in_brief_children,
    overlap_a_collective,
]


class Rows(torch.utils.data.Dataset):
    """One row an epoch takes its worker a long while to decode."""

    def __init__(self, rank, silence):
        self.rank, self.silence = rank, silence

    def __getitem__(self, step):
        epoch, place = divmod(step, STEPS_AN_EPOCH)
        if place == 0 and epoch % 3 == 0 and epoch % world_size() == self.rank:
            compute(self.silence)
        return torch.randn(4, 8, generator=torch.Generator().manual_seed(step * 100 + self.rank))


def world_size():
    return int(os.environ["WORLD_SIZE"])


def train(args):
    dist.init_process_group("gloo")
    # The supervisor reads the recorder in each stall. Filled slowly, it would look like a leak for half an hour.
    for _ in range(RECORDER_ENTRIES):
        dist.all_reduce(torch.zeros(1))
    rank, began = dist.get_rank(), time.monotonic()
    torch.manual_seed(1)
    net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.1), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
    rows, pauses = Rows(rank, args.silence), random.Random(rank)
    # Before Python 3.12, a worker forked beside gloo's threads can deadlock for real (python/cpython#112275).
    workers = multiprocessing.get_context("forkserver")
    workers.set_forkserver_preload(["torch"])
    epoch, done = 0, torch.zeros(1)
    while not done:
        steps = range(epoch * STEPS_AN_EPOCH, (epoch + 1) * STEPS_AN_EPOCH)
        loader = torch.utils.data.DataLoader(rows, None, sampler=steps, num_workers=2, multiprocessing_context=workers)
        for step, batch in zip(steps, loader, strict=True):
            loss = (model(batch) - batch.sum(1, keepdim=True).sin()).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            # Long lines, so that the supervisor's bounded buffers fill early.
            print(f"step {step + 1} loss {loss.item():.4f} rank {rank} {'.' * 400}\n", end="", flush=True)
            time.sleep(args.silence * (0.3 if pauses.random() < 0.03 else 0.005))
        PHASES[epoch % len(PHASES)](epoch % world_size(), args.silence)
        epoch += 1
        done.fill_(epoch >= args.epochs or time.monotonic() - began >= args.seconds)
        dist.broadcast(done, 0)
    if rank == 0:
        digest = hashlib.sha256(b"".join(weight.detach().numpy().tobytes() for weight in net.parameters()))
        Path(args.result).write_text(f"{epoch} {digest.hexdigest()}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seconds", type=float, default=float("inf"))
    parser.add_argument("--epochs", type=int, default=sys.maxsize)
    parser.add_argument("--silence", type=float, required=True)
    parser.add_argument("--result", required=True, help="gets the number of epochs and a digest of the weights")
    train(parser.parse_args())
