"""What watching 8 GPUs costs, on the tests' stand-in driver. A real driver's own time and memory come on top."""

import contextlib
import tempfile
import time
from pathlib import Path

import psutil

from supervise.gpu.watch import GpuWatch
from supervise.model.capture import Process, Role
from tests.gpus.driver import WORKING, StandInDriver

GPUS = 8
SECONDS = 30


def cpu_seconds(process):
    """From the scheduler: clock ticks are too coarse for this."""
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat")) / 1e9


def main():
    ranks = [Process(500 + rank, 1, 1, "python", Role.RANK, rank, rank) for rank in range(GPUS)]
    with tempfile.TemporaryDirectory() as folder:
        driver = StandInDriver(Path(folder), GPUS)
        began = time.perf_counter()
        with contextlib.closing(GpuWatch(driver.environment)) as watch:
            print(f"added to start-up: {(time.perf_counter() - began) * 1000:.0f} ms")
            watch.read_fresh(ranks)
            driver.set(*range(GPUS), **WORKING)
            (helper,) = psutil.Process().children()
            before = cpu_seconds(helper) + time.process_time()
            for _ in range(SECONDS):
                time.sleep(1)
                watch.read(ranks)
            used = cpu_seconds(helper) + time.process_time() - before
            print(f"CPU of the helper and of reading it: {used / SECONDS:.2%} of a core")
            print(f"the helper's PSS: {helper.memory_full_info().pss / 1e6:.1f} MB")
