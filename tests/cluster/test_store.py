"""The sidecar and the coordinator on the real TCPStore."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest

from supervise import log
from supervise.cluster import sidecar
from supervise.cluster.join import open_coordinator
from supervise.cluster.store import Store, StoreDown
from supervise.config import Options
from supervise.errors import SuperviseError
from supervise.model.decision import Action, Ending, EndKind
from supervise.model.sample import Sample
from supervise.model.topology import Topology
from supervise.model.verdict import Cause, Verdict
from supervise.system.deadline import Pending
from tests.cluster.captures import capture_of

TIMEOUT = 120
SECRET = {"SUPERVISE_SECRET": "only the nodes know this"}


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()


@pytest.fixture
def open_store(address):
    stores = []

    def opened(serve, within=TIMEOUT, run_id=""):
        stores.append(Store(address, serve, run_id, os.environ | SECRET, within))
        return stores[-1]

    yield opened
    for store in stores:
        store.close()


@pytest.fixture
def join(address):
    coordinators = []

    def joined(number, nnodes=2, environ=SECRET):
        coordinators.append(open_coordinator(Topology(nnodes, number, address), Options(), os.environ | environ))
        return coordinators[-1]

    yield joined
    for coordinator in reversed(coordinators):
        coordinator.close()


def tick_until_decided(coordinator, **fields):
    deadline = time.monotonic() + TIMEOUT
    while (decision := coordinator.decide(Sample(time.monotonic(), **fields))[1]).action is Action.WATCH:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return decision


def test_the_store_carries_bytes_listens_only_where_told_and_never_sees_the_secret(open_store, address):
    server, client, stranger = open_store(True), open_store(False), open_store(False, run_id="another job")
    with pytest.raises(StoreDown, match="refused"):
        client.exchange({}, ["a"])
    big = os.urandom(3 << 20)
    keys = [f"key-{number}" for number in range(300)]

    assert server.exchange({"a": big}, ["b"]) == {"b": b""}
    assert client.exchange({"key-299": b"\0\xff"}, ["a"]) == {"a": big}
    assert server.exchange({}, keys) == dict.fromkeys(keys, b"") | {"key-299": b"\0\xff"}
    assert stranger.exchange({}, ["a"]) == {"a": b""}
    process = psutil.Process(server.pid)
    assert [tuple(each.laddr) for each in process.net_connections() if each.status == "LISTEN"] == [address]
    assert "SUPERVISE_SECRET" not in process.environ()


def test_a_frozen_store_costs_one_deadline_and_is_replaced(open_store):
    server, client = open_store(True, within=2), open_store(False, within=2)
    server.exchange({"a": b"1"}, [])
    client.exchange({}, ["a"])
    frozen = server.pid
    os.kill(frozen, signal.SIGSTOP)
    # Its threads stop one by one, and the last might still answer.
    os.waitid(os.P_PID, frozen, os.WSTOPPED | os.WNOWAIT)

    for store in (client, server):
        with pytest.raises(StoreDown, match="no answer in 2s"):
            store.exchange({}, ["a"])
    assert not psutil.pid_exists(frozen)
    server.exchange({"a": b"2"}, [])
    assert client.exchange({}, ["a"]) == {"a": b"2"}


def test_a_taken_port_is_served_once_it_is_free(open_store, address):
    server = open_store(True)
    with socket.create_server(address), pytest.raises(StoreDown, match="in use"):
        server.exchange({}, ["a"])

    assert server.exchange({"a": b"1"}, ["a"]) == {"a": b"1"}


def test_the_sidecar_also_works_on_the_whole_of_torch_and_leaves_with_its_input(address):
    command = [sys.executable, sidecar.__file__, "serve", address[0], str(address[1]), "whole"]
    request = sidecar.encode_frame([b"1", b"value", b"key", b"key"])
    done = subprocess.run(command, input=request, capture_output=True, timeout=TIMEOUT, check=True)

    assert done.stdout == sidecar.encode_frame([sidecar.OK]) + sidecar.encode_frame([sidecar.OK, b"value"])


def test_coordinators_settle_end_and_pool_together(join):
    def node(number):
        coordinator = join(number, 3, {"SUPERVISE_SECRET": "pasted" + "\n" * number})
        start = coordinator.agree("start", 10 + number, lambda brought: sorted(brought.items()), (int, list), TIMEOUT)
        ending = Ending(EndKind.CRASHED, 7, "the job exited with 7") if number == 2 else None
        decision = tick_until_decided(coordinator, attempt=number, ending=ending)

        def conclude(captures):
            return Verdict(cause=Cause.UNKNOWN, summary=" ".join(capture.host for capture in captures))

        captures, verdict = coordinator.gather_verdict(f"incident-{number}", capture_of(number, 3, None), conclude)
        after = coordinator.agree(
            f"aftermath-{number}", number, lambda brought: sum(brought.values()), (int, int), TIMEOUT
        )
        coordinator.close()
        return [list(pair) for pair in start], decision.ending.exit_code, verdict.summary, after, len(captures)

    results = [each.result(TIMEOUT) for each in [Pending(lambda number=number: node(number)) for number in range(3)]]

    agreed = ([[0, 10], [1, 11], [2, 12]], 7, "host-0 host-1 host-2", 3)
    assert results == [(*agreed, 3), (*agreed, 1), (*agreed, 1)]


@pytest.mark.parametrize("number", [0, 1])
def test_a_signal_ends_the_wait_for_a_node_that_never_comes(join, number):
    coordinator = join(number)
    waiting = Pending(lambda: coordinator.agree("start", 1, len, (int, int), 3600))
    coordinator.interrupt(Ending(EndKind.SIGNALLED, 130, "SIGINT"))

    assert waiting.result(TIMEOUT) is None
    assert tick_until_decided(coordinator).ending.exit_code == 130


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize("lacking", ["SUPERVISE_SECRET", "torch"])
def test_without_a_secret_or_torch_a_node_says_so_and_ends_with_its_own_job(join, tmp_path, number, lacking):
    (tmp_path / "torch.py").write_text("raise ImportError('libtorch is not built for this machine')")
    environ = SECRET | {"PYTHONPATH": str(tmp_path)} if lacking == "torch" else {"SUPERVISE_SECRET": " "}
    said, spoke = [], threading.Event()
    log.console = lambda line: (said.append(line), spoke.set())
    coordinator = join(number, environ=environ)

    assert spoke.wait(TIMEOUT)
    assert said[0].startswith("cannot coordinate") and lacking in said[0]
    assert coordinator.agree("start", 1, len, (int, int), 3600) is None
    assert tick_until_decided(coordinator, ending=Ending(EndKind.CRASHED, 3, "it failed")).ending.exit_code == 3
    assert coordinator.agree("aftermath-0", 1, len, (int, int), 3600) is None


@pytest.mark.parametrize(("topology", "words"), [(Topology(10**8), "more than"), (Topology(2, 2), "not among")])
def test_an_impossible_topology_is_refused(topology, words):
    with pytest.raises(SuperviseError, match=words):
        open_coordinator(topology, Options(), SECRET)
