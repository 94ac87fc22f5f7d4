"""Two real supervisors on loopback, and what goes wrong between them."""

import contextlib
import os
import re
import signal
import socket
import subprocess

import pytest

from supervise.cluster.messages import LEADER_STATE_KEY, node_state_key
from supervise.cluster.signing import MAGIC
from supervise.cluster.store import Store, StoreDown
from tests.cluster.nodes import IN_CONTACT, Nodes, kill, sidecar_of, wait_for_steps
from tests.harness import JOBS, TIMEOUT, python, wait_until

CRASH_ON_RANK_1 = """
import atexit, os, time
while not os.path.exists("crash-" + os.environ["RANK"]):
    time.sleep(0.05)
atexit.register(os._exit, 7)
{}["label"]
"""


def test_a_hang_on_a_late_node_is_named_on_node_0_and_both_resume_from_one_checkpoint(bench):
    job = Nodes(bench)
    options = ("--max-restarts", 1, "--checkpoint-dir", "saved", "--resume-arg", "--resume {checkpoint}")

    def start(number):
        launcher = ["torchrun", "--nnodes", "2", "--node-rank", str(number), "--master-addr", "127.0.0.1"]
        script = [str(JOBS / "ddp.py"), "--fault", "nap", "--save-to", "saved"]
        return job.start(number, [*launcher, "--master-port", job.master[1], *script], *options)

    (bench.folder / "run-1/node-1/attempt-6").mkdir(parents=True)  # as if it had run before, and node 0 had not
    first = start(0)
    sidecar_of(first)
    second = start(1)

    for node in (first, second):
        node.expect(0)
        assert re.findall(r"begins with (\d+)", node.console) == ["1", "11"]
        verdict = node.verdict()
        assert (verdict["cause"], verdict["culprit_ranks"]) == ("rank-absent", [1])
        assert verdict["where"].endswith("in nap")
        assert "ignored" not in node.stderr
    assert "nap" in (first.run_dir / "incident-1/stacks/rank-1.txt").read_text()
    assert bench.survivors() == []


def test_a_crash_on_one_node_gives_its_code_and_its_error_to_both(bench):
    job = Nodes(bench)
    nodes = [job.start(number, python(CRASH_ON_RANK_1), "--timeout", "5m") for number in range(2)]
    nodes[0].wait_for(IN_CONTACT)
    (bench.folder / "crash-1").touch()

    assert [node.wait() for node in nodes] == [7, 7], nodes[0].console
    assert "KeyError" in nodes[0].verdict()["first_error"]
    assert bench.survivors() == []


def test_a_signal_to_one_node_ends_both_without_an_incident(bench):
    nodes = Nodes(bench).train(None, "--max-restarts", 3, "--timeout", "5m")
    nodes[1].process.send_signal(signal.SIGTERM)

    assert [node.wait() for node in nodes] == [143, 143], nodes[0].console
    assert nodes[0].folders("incident") == []
    assert bench.survivors() == []


def test_a_node_that_is_killed_or_never_starts_is_named_whichever_it_is(bench):
    """Three jobs side by side, since each is mostly a wait."""
    lonely = Nodes(bench, name="never")
    alone = lonely.start(0, lonely.lockstep, "--startup-timeout", "3s")
    survivors = []
    for lost in (0, 1):
        nodes = Nodes(bench, name=f"lost-{lost}").train(None, "--max-restarts", 3)
        kill(nodes[lost])
        survivors.append((nodes[1 - lost], lost))

    for node, lost in survivors:
        verdict = node.expect(75).verdict()
        assert (verdict["cause"], verdict["culprit_hosts"]) == ("node-lost", [socket.gethostname()])
        assert f"node {lost} ({socket.gethostname()}) fell silent" in node.stderr
        assert len(node.read("run.json")["attempts"]) == 1
    assert alone.expect(75).verdict()["cause"] == "node-lost"
    assert "node 1 never came" in alone.stderr
    assert bench.survivors() == []


def test_a_healthy_job_outlives_bad_messages_a_dead_store_a_frozen_one_and_a_dead_supervisor(bench):
    job = Nodes(bench)
    first, second = job.train(None, "--timeout", "6s")
    intruder = Store(job.coordinator, False, "", os.environ, TIMEOUT)

    def overwrite_until_noticed(node, key, value, why):
        def noticed():
            intruder.exchange({key: value()}, [])
            return f"ignored a {why} message" in node.stderr

        wait_until(noticed, why, lambda: node.console)

    def leader_state_is_up():
        with contextlib.suppress(StoreDown):
            return intruder.exchange({}, [LEADER_STATE_KEY])[LEADER_STATE_KEY]

    with contextlib.closing(intruder):
        for node, key in ((first, node_state_key(1)), (second, LEADER_STATE_KEY)):
            old = wait_until(lambda key=key: intruder.exchange({}, [key])[key])
            overwrite_until_noticed(node, key, lambda: os.urandom(300), "garbled")
            overwrite_until_noticed(node, key, lambda: MAGIC + os.urandom(32) + b'{"left":true}\n', "forged")
            wait_for_steps(first, 15)
            overwrite_until_noticed(node, key, lambda old=old: old, "replayed")
        for fault in (signal.SIGKILL, signal.SIGSTOP):
            store = sidecar_of(first)
            store.send_signal(fault)
            wait_until(lambda store=store: not store.is_running(), "the store to be replaced")
            wait_until(leader_state_is_up, "the new store")
    assert "cannot be used (its sidecar died)" in first.stderr

    second.watchdog.kill()
    wait_for_steps(first, 80)
    (bench.folder / "think-1").touch()
    first.wait_for("no word from node 1")
    with pytest.raises(subprocess.TimeoutExpired):  # node 0 sees neither progress nor life for over its timeout
        first.process.wait(9)
    (bench.folder / "finish").touch()
    (bench.folder / "think-1").unlink()

    assert [first.wait(), second.wait()] == [0, 0], first.console
    assert first.folders("incident") == []
    assert re.search(r"messages ignored: \d+ forged, \d+ garbled, \d+ replayed", first.stderr)
