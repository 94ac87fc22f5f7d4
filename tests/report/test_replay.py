import gzip
import json

import pytest

from supervise.errors import SuperviseError
from supervise.model.decision import Ending, EndKind
from supervise.model.gpus import GpuActivity, GpuReading
from supervise.model.run import AttemptRecord, Run
from supervise.model.sample import RankSample, Sample, WaitState, Work
from tests.judge.simulated_jobs import ASLEEP, BASELINE, NCCL_WAITS
from tests.report.night import open_directory


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Under --on-hang report: a silent pause of 100 s that ends by itself, then a hang that is stopped after 200 s."""
    directory = open_directory(tmp_path_factory.mktemp("recorded"), on_hang="report", timeout=150.0)
    step, idle = 0, Work(0.0, 0.0)
    for time, moves in enumerate([True] * 20 + [False] * 100 + [True] * 20 + [False] * 200):
        step += moves
        looks = (None, None) if moves else (WaitState(waiting=True), WaitState(waiting=False))
        ranks = tuple(
            RankSample(rank, 10 + rank, joined=True, step=step, own=idle, children=idle, look=look)
            for rank, look in enumerate(looks)
        )
        directory.journal(Sample(float(time), ranks=ranks, others=idle, step=step, advances=step))
    directory.save_run(Run(command=("x",), attempts=(AttemptRecord(0, 1e10, 1e10, Ending(EndKind.HUNG, 124)),)))
    directory.close()
    return directory.path


def stops(cli, *arguments):
    result = json.loads(cli("replay", "--json", *arguments))
    return [(stall["step"], stall["stop_after"], stall["outcome"]) for stall in result["stalls"]], result


def test_by_default_the_recorded_limits_are_tried(recorded, cli):
    found, result = stops(cli, recorded)
    assert found == [(20, None, "recovered"), (40, 150, "hung")]
    assert (result["samples"], result["wrong_stops"], result["longest_quiet"], result["caveats"]) == (340, 0, 100, [])
    assert [action["action"] for action in result["actions"]] == ["dump", "dump", "stop"]


def test_a_limit_that_is_too_tight_is_shown_to_stop_a_healthy_job(recorded, cli, tmp_path):
    (tmp_path / "job.yaml").write_text("timeout: 1m\nmax-restarts: 3\n")
    assert stops(cli, recorded, "--config", tmp_path / "job.yaml")[0] == [(20, 60, "recovered"), (40, 60, "hung")]
    text = cli("replay", recorded, "--timeout", "1m")
    assert text.startswith("These limits would have stopped the job 2 times, 1 of them WRONGLY")
    assert "WRONG stop after 1m" in text and "1m40s  with no sign of life (--timeout)" in text


def test_it_claims_nothing_past_the_end_of_the_journal(recorded, cli):
    text = cli("replay", recorded, "--timeout", "auto")
    assert "would not have stopped the job in the time recorded" in text and "is not known" in text


def test_bad_input(recorded, night, cli):
    with pytest.raises(SuperviseError, match="--timeout cannot be '10'"):
        cli("replay", recorded, "--timeout", "10")
    with pytest.raises(SuperviseError, match="no journal"):
        cli("replay", night)


@pytest.mark.parametrize(("watts", "stopped"), [(130.0, True), (600.0, False)])
def test_waiting_and_spinning_are_decided_anew_from_the_journals_inputs(tmp_path, cli, watts, stopped):
    """As recorded, the GPUs work and nobody waits. Only the readings and the stacks tell the two cases apart."""
    directory, spinning = open_directory(tmp_path), Work(1.0, 0.0)
    reading = {"utilisation": 100, "memory_utilisation": 0, "watts": watts, "baseline": BASELINE}
    gpus = tuple(GpuReading(f"GPU-{n}", n, GpuActivity.WORKING, True, ranks=(n,), **reading) for n in (0, 1))
    for time in range(100):
        look = WaitState(False, stacks=NCCL_WAITS[0], still_for=time) if time > 2 else None
        ranks = tuple(RankSample(n, 10 + n, joined=True, own=spinning, children=ASLEEP, look=look) for n in (0, 1))
        directory.journal(Sample(float(time), ranks=ranks, others=ASLEEP, gpus=gpus, advances=min(time, 2)))
    directory.close()
    assert bool(stops(cli, tmp_path, "--timeout", "60s")[1]["stops"]) is stopped
    assert gzip.decompress((tmp_path / "journal.jsonl.gz").read_bytes()).count(b"log_loss") == 2 * 4  # once a member
