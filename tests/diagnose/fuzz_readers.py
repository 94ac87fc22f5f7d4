"""The target of scripts/fuzz: no input may make a reader, a rule or the report raise."""

import json
import pickle
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["supervise"]):
    from supervise.diagnose.text import render_brief, render_verdict
    from supervise.errors import SuperviseError
    from supervise.report.sources import read_paths

from tests.diagnose.scenarios import SCENARIOS
from tests.parse.test_recorder import dump, entry
from tests.report.test_sources import stored


def write_seeds(corpus):
    records = dump(entry("nccl:all_reduce", 1), entry("nccl:send 0->1", 1, "scheduled"), entry("nccl:coalesced", 1))
    threads = [{"pid": 7, "thread_name": "MainThread", "frames": [{"name": "f", "filename": "a.py", "line": 1}]}]
    texts = [json.dumps(records), json.dumps(threads), *(scenario.text for scenario in SCENARIOS.values())]
    for number, seed in enumerate([pickle.dumps(records, 2), stored(1), *map(str.encode, texts)]):
        (corpus / f"seed-{number}").write_bytes(seed)


def main():
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    write_seeds(corpus)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "input_0")

        def diagnose(data):
            file.write_bytes(data)
            try:
                verdict = read_paths([str(file)]).verdict()
            except SuperviseError:
                return
            "".join([render_verdict(verdict), *render_brief(verdict)]).encode()

        atheris.Setup(sys.argv, diagnose)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
