"""The page for 4,096 ranks, the cost of keeping a run directory, and a night's replay."""

import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from supervise.config import Options
from supervise.model.decision import Action, Decision
from supervise.model.run import Run
from supervise.rundir import layout
from tests.report.monitor import Monitor
from tests.report.night import open_directory, training_sample, write_night

NIGHT = 12 * 3600
HOUR = 3600
LOG_RATE = 100e6
PIECE = b"step 123456 loss 1.2345 lr 0.0001 tokens/s 123456".ljust(63) + b"\n"


def main():
    with tempfile.TemporaryDirectory() as scratch:
        for measure in (page, upkeep, flood, journal):
            measure(Path(scratch, measure.__name__))


def timed(*arguments):
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    subprocess.run([sys.executable, "-m", "supervise", *map(str, arguments)], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return f"{time.monotonic() - began:.2f} s ({cpu:.2f} s of CPU)"


def page(folder):
    root = write_night(folder / "run", ranks=4096, culprit=2741)
    took = timed("report", root, "--html", folder / "page.html")
    print(f"page, 4,096 ranks, 2 incidents: {os.path.getsize(folder / 'page.html') / 1e6:.2f} MB in {took}")
    took = timed("report", root, "--bundle", folder / "bundle.tar.gz")
    print(f"bundle of the same: {os.path.getsize(folder / 'bundle.tar.gz') / 1e6:.2f} MB in {took}")


def upkeep(folder, seconds=15):
    """What each second of a healthy 8-rank job costs: its journal, status and a line of log."""
    directory = open_directory(folder)
    monitor = Monitor(Options(), directory)
    samples = [training_sample(float(second), 8, random.Random(second)) for second in range(seconds)]
    run, decision = Run(command=("train.py",)), Decision(Action.WATCH, "making progress")
    began = time.process_time()
    for sample in samples:
        directory.journal(sample)
        directory.write_output(0, 0, PIECE)
        monitor.publish(run, sample, decision)
        time.sleep(1)
    print(f"upkeep, 8 ranks: {(time.process_time() - began) / seconds:.3%} of a core")
    monitor.close()
    directory.close()


def flood(folder, seconds=3):
    directory = open_directory(folder)
    chunk, sent, began, cpu = PIECE * 1024, 0, time.monotonic(), time.process_time()
    while sent < LOG_RATE * seconds:
        directory.write_output(0, 0, chunk)
        sent += len(chunk)
        time.sleep(max(began + sent / LOG_RATE - time.monotonic(), 0))
    directory.close()
    took, cpu = time.monotonic() - began, time.process_time() - cpu
    dropped = directory.writer.dropped_bytes
    print(f"logs at {sent / took / 1e6:.0f} MB/s: {dropped} bytes dropped, {cpu / took:.0%} of a core")


def journal(folder):
    """An hour is written, and stands for each of the night's twelve."""
    directory, rng = open_directory(folder), random.Random(0)
    for second in range(HOUR):
        directory.journal(training_sample(float(second), 8, rng))
    directory.close()
    path = folder / layout.JOURNAL
    path.write_bytes(path.read_bytes() * (NIGHT // HOUR))
    took = timed("replay", folder)
    print(f"journal, 8 ranks and GPUs, 12 hours: {path.stat().st_size / 1e6:.1f} MB, replayed in {took}")
