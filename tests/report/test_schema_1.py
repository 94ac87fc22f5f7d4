"""schema_1/ is a real run of the first release, with other paths and fewer dumps. It must open for ever, as it is."""

import json
import shutil
from pathlib import Path

import msgspec

from supervise.diagnose.verdict import diagnose_captures
from supervise.model.capture import Capture
from tests.report.night import open_directory

STORED = Path(__file__).parent / "schema_1"


def test_it_is_reported(cli, tmp_path):
    summary = json.loads(cli("report", STORED, "--json", "--html", tmp_path / "p.html", "--bundle", tmp_path / "b.tgz"))
    assert (summary["state"], summary["exit_code"], summary["costs"]["steps_lost"], summary["gaps"]) == (
        "crashed",
        1,
        1,
        [],
    )
    assert [case["verdict"]["cause"] for case in summary["incidents"]] == ["rank-absent", "user-error", "user-error"]
    assert "Snoozed for 1h." in [entry["text"] for entry in summary["timeline"]]
    assert summary["dumps"][0]["time"] < summary["incidents"][0]["time"]
    assert 'class="plot"' in (tmp_path / "p.html").read_text()
    assert json.loads(cli("status", STORED, "--json"))["attempt"] == 2


def test_it_is_replayed(cli):
    stalls = json.loads(cli("replay", STORED, "--json"))["stalls"]
    assert [(stall["step"], stall["outcome"]) for stall in stalls if stall["stop_after"]] == [(11, "hung")]


def test_it_is_diagnosed(cli):
    assert json.loads(cli("diagnose", "--json", STORED))["cause"] == "user-error"
    stored = json.loads((STORED / "incident-1/captures.json").read_text())
    assert diagnose_captures(msgspec.convert(stored["captures"], list[Capture])).culprit_ranks == (1,)


def test_a_new_run_goes_on_from_it(tmp_path):
    directory = open_directory(shutil.copytree(STORED, tmp_path / "run"))
    directory.close()
    assert [attempt.checkpoint and attempt.checkpoint.step for attempt in directory.earlier.attempts] == [None, 10, 20]
