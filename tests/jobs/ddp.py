"""A data-parallel job that misbehaves on request, once: ddp.py [--fault NAME] [--culprit RANK] [--resume FILE]."""

import argparse
import atexit
import ctypes
import hashlib
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

STRUCK = Path("struck")  # in the working directory; the fault is spent once it exists


def nap():
    time.sleep(3600)


def spin():
    while True:
        sorted(range(1000))


def grip_the_gil():
    ctypes.PyDLL(None).pause()


def stop_self():
    signal.raise_signal(signal.SIGSTOP)


def stop_inside():
    """The others come to the collective only once this rank has stopped in it."""
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGSTOP)).start()
    Path("pid").symlink_to(f"/proc/{os.getpid()}/stat")


def await_stopped_peer():
    while not Path("pid").exists() or ") T " not in Path("pid").read_text():
        time.sleep(0.05)


def abort_at_exit():
    atexit.register(os.abort)


def relock():
    with (lock := threading.Lock()):
        lock.acquire()


def dig_in():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.run(["sh", "-c", "setsid sleep 3600 &"], check=True)
    nap()


def chatter():
    for count in range(10**6):
        print(f"sync: no answer, retrying ({count}/1000000)", flush=True)
        time.sleep(0.2)


def other_collective():
    dist.all_gather([torch.zeros(2) for _ in range(dist.get_world_size())], torch.zeros(2))


def bad_value():
    raise ValueError("row 17 has no label")


def bad_pointer():
    ctypes.string_at(0)


def hide():
    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE
    nap()


def for_a_while(work, seconds=7):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        work()


def long_phases():
    """Each is silent for longer than the tests' timeout, and healthy."""
    for_a_while(lambda: torch.rand(100, 100).inverse())
    with open("scratch.bin", "wb", buffering=0) as file:
        for_a_while(lambda: (file.write(bytes(200_000)), time.sleep(0.2)))
    subprocess.run([sys.executable, "-c", "import time\nend = time.time() + 7\nwhile time.time() < end: pass"])


FAULTS = {
    function.__name__: function
    for function in (nap, spin, grip_the_gil, stop_self, relock, dig_in, chatter, other_collective, bad_value)
    + (bad_pointer, hide, long_phases, stop_inside, abort_at_exit)
}


class Rows(torch.utils.data.Dataset):
    def __init__(self, rank, stuck_at):
        self.rank, self.stuck_at = rank, stuck_at

    def __getitem__(self, step):
        if step == self.stuck_at:
            fetch_row()
        return torch.randn(4, 8, generator=torch.Generator().manual_seed(step * 100 + self.rank))


def fetch_row():
    STRUCK.touch()
    os.read(os.pipe()[0], 1)


def train(args):
    dist.init_process_group("gloo", timeout=timedelta(seconds=args.group_timeout))
    rank = dist.get_rank()
    fault = args.fault if rank == args.culprit and not STRUCK.exists() else None
    torch.manual_seed(1)
    net, first = torch.nn.Linear(8, 1), 1
    if args.resume:
        saved = torch.load(args.resume)
        net.load_state_dict(saved["net"])
        first = saved["step"] + 1
    model = torch.nn.parallel.DistributedDataParallel(net) if args.wrap else net
    steps = range(first, args.steps + 1)
    rows = Rows(rank, args.at if fault == "loader" else None)
    loader = torch.utils.data.DataLoader(rows, None, sampler=steps, num_workers=int(args.fault == "loader"))
    print(f"rank {rank} is pid {os.getpid()}, and begins with {first}", file=sys.stderr, flush=True)
    for step, batch in zip(steps, loader, strict=True):
        if step == args.at and fault in FAULTS:
            STRUCK.touch()
            FAULTS[fault]()
        elif step == args.at and args.fault == "stop_inside":
            await_stopped_peer()
        model(batch).square().mean().backward()
        with torch.no_grad():
            for weight in net.parameters():
                if not args.wrap:
                    dist.all_reduce(weight.grad.div_(dist.get_world_size()))
                weight -= 0.1 * weight.grad
                weight.grad = None
        if rank == 0:
            print(f"step {step}", flush=True)
        if rank == 0 and args.save_to and step % 5 == 0:
            os.makedirs(args.save_to, exist_ok=True)
            torch.save({"net": net.state_dict(), "step": step}, f"{args.save_to}/step-{step}.pt")
        time.sleep(args.pace)
    dist.barrier()
    if rank == 0:
        print("weights", hashlib.sha256(net.weight.detach().numpy().tobytes()).hexdigest(), flush=True)
    dist.destroy_process_group()


def train_spawned(index, args):
    os.environ.update(RANK=str(index), WORLD_SIZE=str(args.spawn))
    train(args)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--fault", choices=[*FAULTS, "loader"])
    parser.add_argument("--culprit", type=int, default=1)
    parser.add_argument("--at", type=int, default=12)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--pace", type=float, default=0.05)
    parser.add_argument("--group-timeout", type=float, default=1800)
    parser.add_argument("--wrap", action="store_true", help="use DistributedDataParallel, whose import takes seconds")
    parser.add_argument("--save-to")
    parser.add_argument("--resume")
    parser.add_argument("--spawn", type=int, help="start this many ranks with mp.spawn; needs MASTER_PORT")
    arguments = parser.parse_args()
    if arguments.spawn:
        torch.multiprocessing.spawn(train_spawned, (arguments,), arguments.spawn)
    else:
        train(arguments)
