"""Every scenario's verdict, word for word, against verdicts.txt.

After a change that is meant to alter verdicts, rewrite the file and read its diff:

    UPDATE_VERDICTS=1 pytest tests/diagnose/test_snapshot.py
"""

import os
from pathlib import Path

import pytest

from supervise.diagnose.rules import RULES
from supervise.diagnose.verdict import diagnose_captures
from tests.diagnose.emitters import verdict_of
from tests.diagnose.scenarios import SCENARIOS
from tests.diagnose.scenarios.captures import CAPTURES

SNAPSHOT = Path(__file__).with_name("verdicts.txt")


@pytest.fixture(scope="module")
def verdicts():
    pasted = {name: verdict_of(scenario.text) for name, scenario in SCENARIOS.items()}
    return pasted | {f"live: {name}": diagnose_captures([capture]) for name, (_, _, capture) in CAPTURES.items()}


def describe(name, verdict):
    fields = [
        ("cause", f"{verdict.cause.value} ({verdict.confidence})"),
        ("rule", verdict.rule),
        ("ranks", " ".join(map(str, verdict.culprit_ranks))),
        ("pids", " ".join(map(str, verdict.culprit_pids))),
        ("hosts", " ".join(verdict.culprit_hosts)),
        ("gpus", " ".join(verdict.culprit_gpus)),
        ("summary", verdict.summary),
        ("where", verdict.where),
        ("error", verdict.first_error),
        *(("next", step) for step in verdict.next_steps),
        ("restart", "helps" if verdict.restart_helps else "does not help"),
    ]
    return f"[{name}]\n" + "".join(f"{label:8} {value}\n" for label, value in fields if value)


def test_no_verdict_has_changed(verdicts):
    text = "\n".join(describe(name, verdicts[name]) for name in sorted(verdicts))
    if os.environ.get("UPDATE_VERDICTS"):
        SNAPSHOT.write_text(text, encoding="utf-8")
    assert text.split("\n\n") == SNAPSHOT.read_text(encoding="utf-8").split("\n\n")


@pytest.mark.parametrize("name", CAPTURES)
def test_a_capture_gets_its_cause_and_ranks(verdicts, name):
    verdict = verdicts[f"live: {name}"]
    assert (verdict.cause, list(verdict.culprit_ranks)) == CAPTURES[name][:2], verdict.summary


def test_every_rule_decides_some_scenario(verdicts):
    assert {verdict.rule for verdict in verdicts.values()} == {rule.__name__ for rule in RULES}
