"""A DDP job on NCCL in which rank 1 misbehaves on request, once: on_nccl.py [--fault NAME] [--resume FILE]."""

import argparse
import hashlib
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
CULPRIT, FAULTY_STEP, STEPS = 1, 12, 15
STRUCK = Path("struck")


def nap():
    time.sleep(3600)


def nap_in_backward():
    net[0].weight.register_hook(lambda _: nap())


def spin():
    while True:
        sorted(range(1000))


def stop_self():
    signal.raise_signal(signal.SIGSTOP)


def endless_kernel():
    torch.cuda._sleep(10**13)  # clock cycles: over an hour


def other_collective():
    dist.broadcast(torch.zeros(1 << 22, device="cuda"), 0)


def other_size():
    dist.all_reduce(torch.zeros(1 << 22, device="cuda"))


def other_group():
    dist.all_reduce(torch.zeros(8, device="cuda"), group=side_group)


def early_exit():
    raise SystemExit(0)


def bad_value():
    raise ValueError("row 17 has no label")


def bad_index():
    torch.zeros(4, device="cuda")[torch.tensor([17], device="cuda")].item()


def too_much_memory():
    torch.empty(1 << 40, device="cuda")


def long_phases():
    """Each is silent for longer than the tests' timeout, and healthy."""
    matrix = torch.rand(4096, 4096, device="cuda")
    end = time.monotonic() + args.phase
    while time.monotonic() < end:
        (matrix @ matrix).sum().item()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        matrix.add_(1)
        sum(iter(lambda: time.monotonic() < end + args.phase, False))
    graph.replay()
    torch.compile(lambda rows: rows.softmax(1).square().sum())(matrix).item()


class Rows(torch.utils.data.Dataset):
    def __getitem__(self, step):
        if fault == "loader" and step == FAULTY_STEP:
            STRUCK.touch()
            os.read(os.pipe()[0], 1)
        return torch.randn(64, 256, generator=torch.Generator().manual_seed(step * 100 + RANK))


def join():
    if torch.cuda.device_count() < WORLD:
        # NCCL refuses two ranks on one GPU of one host. As hosts of their own they talk through sockets.
        os.environ["NCCL_HOSTID"] = f"rank-{RANK}"
    torch.cuda.set_device(RANK % torch.cuda.device_count())
    dist.init_process_group("nccl", timeout=timedelta(seconds=args.group_timeout))
    group = dist.new_group()
    dist.all_reduce(torch.zeros(8, device="cuda"), group=group)
    return group


def train(first):
    model = torch.nn.parallel.DistributedDataParallel(net)
    steps = range(first, STEPS + 1)
    loader = torch.utils.data.DataLoader(Rows(), None, sampler=steps, num_workers=int(args.fault == "loader"))
    for step, batch in zip(steps, loader, strict=True):
        batch = batch.cuda()
        if step == FAULTY_STEP and fault in globals():
            STRUCK.touch()
            globals()[fault]()
        loss = model(batch).square().mean()
        loss.backward()
        with torch.no_grad():
            for weight in net.parameters():
                weight -= 0.1 * weight.grad
                weight.grad = None
        loss = loss.item()
        if RANK == 0:
            print(f"step {step} loss {loss:.4f}", flush=True)
        if RANK == 0 and step % 5 == 0:
            os.makedirs("out", exist_ok=True)
            torch.save({"net": net.state_dict(), "step": step}, f"out/step-{step}.pt")
        time.sleep(0.2)


parser = argparse.ArgumentParser()
parser.add_argument("--fault", help="the name of a function here, or loader")
parser.add_argument("--group-timeout", type=float, default=600)
parser.add_argument("--phase", type=float, default=12)
parser.add_argument("--resume")
args = parser.parse_args()
fault = args.fault if RANK == CULPRIT and not STRUCK.exists() else None
side_group = join()
torch.manual_seed(1)
net = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1)).cuda()
saved = torch.load(args.resume) if args.resume else {"net": net.state_dict(), "step": 0}
net.load_state_dict(saved["net"])
train(saved["step"] + 1)
if RANK == 0:
    print("weights", hashlib.sha256(net[0].weight.detach().cpu().numpy().tobytes()).hexdigest(), flush=True)
dist.destroy_process_group()
