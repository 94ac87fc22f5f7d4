"""How long it takes to choose among 100 checkpoints, small and large, and to list them all."""

import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from supervise.checkpoints.listing import list_checkpoints
from supervise.cluster.coordinator import SingleNode
from supervise.config import Options
from supervise.resume.resumer import Resumer

CHECKPOINTS, WEIGHTS, RANKS = 100, 300, 8  # Llama 2 7B has 291 weights


def save(state, path):
    """A real torch.save file, whose tensors are holes that take no room on the disk."""
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(state, path)


def training_state(width):
    with FakeTensorMode():
        model = {f"layers.{index}.weight": torch.empty(width, width) for index in range(WEIGHTS)}
        moments = {
            index: {"step": torch.empty(()), "exp_avg": torch.empty_like(one), "exp_avg_sq": torch.empty_like(one)}
            for index, one in enumerate(model.values())
        }
    return model, {"state": moments, "param_groups": []}


def single_files(name):
    def write(root, model, optimizer):
        for step in range(1, CHECKPOINTS + 1):
            path = root / name.format(step=step, loss=step * 37 % 101)
            save({"model": model, "optimizer": optimizer, "step": step}, path)

    return write


def trainer_folders(root, model, optimizer):
    files = {"pytorch_model.bin": model, "optimizer.pt": optimizer, "scheduler.pt": {}}
    files |= {f"rng_state_{rank}.pth": {} for rank in range(RANKS)}
    for step in range(1, CHECKPOINTS + 1):
        (folder := root / f"checkpoint-{step}").mkdir()
        for name, state in files.items():
            save(state, folder / name) if step == 1 else os.link(root / "checkpoint-1" / name, folder / name)
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))


def timed(call, repeats):
    """Median seconds on the clock and of CPU."""
    runs = []
    for _ in range(repeats):
        wall, cpu = time.perf_counter(), time.process_time()
        call()
        runs.append((time.perf_counter() - wall, time.process_time() - cpu))
    return "{:.2f} s ({:.2f} s CPU)".format(*map(statistics.median, zip(*runs, strict=True)))


def measure(name, write, width):
    with tempfile.TemporaryDirectory() as root:
        write(Path(root), *training_state(width))
        size = sum(path.stat().st_size for path in Path(root).rglob("*")) / CHECKPOINTS
        options = Options(checkpoint_dir=root)
        resumer = Resumer(options, (), SingleNode(options.policy))
        assert resumer.prepare(0).checkpoint.step == CHECKPOINTS
        choosing, listing = timed(lambda: resumer.prepare(0), 5), timed(lambda: list_checkpoints(root, None), 1)
        print(f"{name}, {size / 1e6:,.0f} MB each: choose {choosing}; list all {listing}", flush=True)


def main():
    print(f"{CHECKPOINTS} checkpoints of {4 * WEIGHTS} tensors, headers in the page cache")
    measure("Trainer", trainer_folders, 16)
    measure("Trainer", trainer_folders, 4096)
    measure("torch.save named by step", single_files("step-{step}.pt"), 4096)
    measure("torch.save named by loss", single_files("loss=0.{loss:03}.pt"), 4096)


if __name__ == "__main__":
    main()
