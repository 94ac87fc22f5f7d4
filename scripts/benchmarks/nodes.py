"""Node 0 of a job of 256 and of 2,048 nodes, with 8 ranks each, of which one falls asleep.

Node 0 is real: its coordinator, its TCPStore, the judge, the rules and the run directory. The other nodes are
real members too, each with its own connection to the store, but one process drives them all on made-up samples.
"""

import ctypes
import fcntl
import gc
import multiprocessing
import os
import resource
import socket
import struct
import sys
import tempfile
import time
from typing import NamedTuple

import psutil

from supervise.cluster import sidecar
from supervise.cluster.endings import Node
from supervise.cluster.follower import Follower
from supervise.cluster.intervals import TICK, intervals_for
from supervise.cluster.join import open_coordinator
from supervise.cluster.member import VERDICT, MemberConfig, QuestionState
from supervise.cluster.signing import MessageSigner
from supervise.cluster.store import SIDECAR_VARIABLES
from supervise.cluster.thinning import pack_within_budget
from supervise.config import Options
from supervise.diagnose.verdict import diagnose_captures
from supervise.model.decision import Action
from supervise.model.run import Run
from supervise.model.topology import Topology
from supervise.rundir.directory import RunDirectory
from supervise.system.linux import keep_heap_small
from tests.cluster.captures import RANKS_PER_NODE, capture_of, sample_of
from tests.report.monitor import Monitor

SIZES = (256, 2048)
TRAINING_SECONDS = 15
OPTIONS = Options(timeout=48.0, dump_after=9.0)
SECRET = "a benchmark's secret"
CAPTURING = (Action.DUMP, Action.END)
CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1


class Figures(NamedTuple):
    training_cores: float
    stalled_cores: float
    verdict_seconds: float
    written_seconds: float
    watchdog_mb: float
    sidecar_mb: float


def culprit_of(nnodes):
    return nnodes * RANKS_PER_NODE * 2 // 3


def sample_now(node, nnodes, hung_at):
    now = time.monotonic()
    if not hung_at:
        return sample_of(node, nnodes, now, int(now))
    return sample_of(node, nnodes, now, int(hung_at), culprit_of(nnodes), max(now - hung_at, 0.01))


def pack(node, nnodes, detailed=False):
    return pack_within_budget(capture_of(node, nnodes, culprit_of(nnodes)), nnodes, detailed)


def drive_followers(nnodes, address, ready, hung_at):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.disable()
    payloads = {node: pack(node, nnodes) for node in range(1, nnodes)}  # ahead: real nodes pack side by side
    store_class = sidecar.load_store_class(lean=True)
    intervals, members = intervals_for(nnodes, OPTIONS.policy), []
    for number in range(1, nnodes):
        signer = MessageSigner(SECRET, Topology(nnodes), print)
        setting = MemberConfig(
            Node(number, f"host-{number}"), nnodes, f"n{number}", OPTIONS.policy, intervals, signer, print
        )
        members.append((sidecar.connect(store_class, *address), Follower(setting, time.monotonic())))
    ready.set()
    while True:
        began = time.monotonic()
        for store, member in members:
            follow(member, nnodes, hung_at.value, payloads)
            writes, reads = member.writes(time.monotonic()), member.reads()
            keys = [f"supervise//{key}".encode() for key in (*writes, *reads)]
            values = sidecar.exchange(store, [b"%d" % len(writes), *writes.values(), *keys])
            member.receive(dict(zip(reads, values, strict=True)), time.monotonic())
        pause = intervals.hurry if members[0][1].hurried else max(intervals.poll, TICK)
        time.sleep(max(began + pause - time.monotonic(), 0))


def follow(member, nnodes, hung_at, payloads):
    now, number = time.monotonic(), member.node.number
    if member.asking:
        if member.wait(now) is not QuestionState.PENDING:
            member.close_question(now)
    elif not member.outcome and member.decide(sample_now(number, nnodes, hung_at), now)[1].action in CAPTURING:
        member.ask(VERDICT, pack(number, nnodes, True) if member.detailed else payloads[number], 45, now)


class NodeZero:
    def __init__(self, nnodes, address, folder, hung_at):
        topology, options = Topology(nnodes, 0, address), Options(run_dir=folder)
        self.nnodes, self.hung_at = nnodes, hung_at
        self.coordinator = open_coordinator(topology, OPTIONS, os.environ | {"SUPERVISE_SECRET": SECRET})
        self.run_dir = RunDirectory(options, topology)
        self.monitor = Monitor(options, self.run_dir)

    @property
    def sidecar(self):
        return next(child for child in psutil.Process().children() if sidecar.__file__ in child.cmdline())

    def tick_until(self, done):
        """Returns the last decision, and the cores used meanwhile."""
        began, spent = time.monotonic(), self._cpu()
        while True:
            tick = time.monotonic()
            sample, decision = self.coordinator.decide(sample_now(0, self.nnodes, self.hung_at.value))
            self.run_dir.journal(sample)
            self.monitor.publish(Run(command=("train",)), sample, decision)
            if done(sample, decision):
                return decision, (self._cpu() - spent) / (time.monotonic() - began)
            time.sleep(max(tick + TICK - time.monotonic(), 0))

    def conclude(self, kind):
        """Seconds from the capture to the verdict, and to its being on disk."""
        capture, began = capture_of(0, self.nnodes, None), time.monotonic()
        captures, verdict = self.coordinator.gather_verdict(kind, capture, diagnose_captures)
        concluded = time.monotonic()
        assert verdict.culprit_ranks == (culprit_of(self.nnodes),), verdict.summary
        assert not any("no capture from" in line for line in verdict.missing), verdict.missing
        folder = self.run_dir.keep(kind, captures, verdict)
        while not (folder / "verdict.json").exists():
            time.sleep(0.02)
        return concluded - began, time.monotonic() - began

    def _cpu(self):
        return time.process_time() + sum(self.sidecar.cpu_times()[:2])


def peak_mb(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 / 1e6


def enter_own_network():
    """Where that is allowed. Each connection makes a reverse lookup, which fails at once without a network."""
    if ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0:
        with socket.socket() as handle:
            fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.environ.update(SIDECAR_VARIABLES, TORCH_CPP_LOG_LEVEL="ERROR")


def measure(nnodes, results):
    enter_own_network()
    keep_heap_small()  # as the watchdog does
    context = multiprocessing.get_context("spawn")
    ready, hung_at = context.Event(), context.Value("d", 0.0, lock=False)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    with tempfile.TemporaryDirectory() as folder:
        node = NodeZero(nnodes, address, folder, hung_at)
        others = context.Process(target=drive_followers, args=(nnodes, address, ready, hung_at), daemon=True)
        others.start()
        try:
            assert ready.wait(600), "the other nodes did not connect"
            node.tick_until(lambda sample, _: len(sample.ranks) == nnodes * RANKS_PER_NODE)
            until = time.monotonic() + TRAINING_SECONDS
            _, training = node.tick_until(lambda *_: time.monotonic() > until)
            hung_at.value = time.monotonic()
            node.tick_until(lambda _, decision: decision.action is Action.DUMP)
            node.conclude("dump")
            _, stalled = node.tick_until(lambda _, decision: decision.action is Action.END)
            verdict, written = node.conclude("incident")
            results.put(Figures(training, stalled, verdict, written, peak_mb(os.getpid()), peak_mb(node.sidecar.pid)))
        finally:
            others.kill()
            node.monitor.close()
            node.run_dir.close()


def main():
    context = multiprocessing.get_context("spawn")
    print("nodes  ranks  CPU training  CPU stalled  verdict  on disk  peak RSS (watchdog + sidecar)")
    for nnodes in [int(word) for word in sys.argv[1:] if word.isdigit()] or SIZES:
        results = context.SimpleQueue()
        process = context.Process(target=measure, args=(nnodes, results))  # a fresh one, for its peak memory
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"the run with {nnodes} nodes failed")
        got = results.get()
        print(
            f"{nnodes:5} {nnodes * RANKS_PER_NODE:6} {got.training_cores:13.1%} {got.stalled_cores:12.1%}"
            f" {got.verdict_seconds:7.1f}s {got.written_seconds:7.1f}s"
            f"  {got.watchdog_mb + got.sidecar_mb:.0f} MB ({got.watchdog_mb:.0f} + {got.sidecar_mb:.0f})",
            flush=True,
        )


if __name__ == "__main__":
    main()
