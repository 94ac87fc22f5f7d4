"""`supervise diagnose` on each kind of thing that it may be given."""

import gzip
import io
import itertools
import json
import pickle
import random
import subprocess
import sys
import tarfile

import msgspec
import pytest

from supervise.errors import SuperviseError
from supervise.parse.logs import read_log
from supervise.report.sources import read_paths
from tests.diagnose.emitters import log, lost_peer, pyspy, traceback
from tests.diagnose.scenarios import SCENARIOS
from tests.diagnose.test_captures import ALL_REDUCE, UPLOAD, capture, rank
from tests.parse.test_recorder import dump, entry

HANG = SCENARIOS["root cause is a waiter"].text


def outcome(*paths):
    verdict = read_paths(list(map(str, paths))).verdict()
    return verdict.cause.value, list(verdict.culprit_ranks)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def diagnose(*arguments, text=b""):
    command = [sys.executable, "-m", "supervise", "diagnose", *map(str, arguments)]
    return subprocess.run(command, input=text, capture_output=True)


def stored(culprit):
    ranks = [rank(number, UPLOAD if number == culprit else ALL_REDUCE) for number in range(3)]
    return msgspec.json.encode({"schema": 1, "captures": [capture(*ranks)]})


def test_the_command_reads_gzip_from_standard_input():
    done = diagnose("--json", "-", text=gzip.compress(HANG.encode()))
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["schema"], verdict["culprit_ranks"]) == (0, 1, [1])


def test_text_and_page_show_no_secret_and_no_escape(tmp_path):
    token = "hf_" + "a1B2" * 9
    write(tmp_path, {"job.log": log(traceback(1, f"ValueError: <script> {token} \x1bc is refused"))})
    done = diagnose(tmp_path / "job.log", "--html", tmp_path / "page.html")
    for shown in (done.stdout.decode(), (tmp_path / "page.html").read_text()):
        assert "is refused" in shown and token not in shown and "\x1b" not in shown
    assert "<script> " not in (tmp_path / "page.html").read_text()


def test_a_missing_file_is_a_usage_error(tmp_path):
    done = diagnose(tmp_path / "absent.log")
    assert (done.returncode, done.stdout) == (125, b"")
    assert b"No such file" in done.stderr


def test_files_that_are_one_ranks_each(tmp_path):
    victim = [line.removeprefix("[rank0]: ") for line in lost_peer(0)]
    files = {"rank-0.log": log(victim), "rank-1.log.gz": gzip.compress(log(traceback(None, "KeyError: 1")).encode())}
    assert outcome(write(tmp_path, files | {"model.pt": b"\x80\x02", "core": bytes(range(32)) * 9})) == (
        "user-error",
        [1],
    )


def test_flight_recorder_files(tmp_path):
    def records(number):
        late = [] if number == 2 else [entry("nccl:all_reduce", 8, "started")]
        return pickle.dumps(dump(entry("nccl:all_reduce", 7), *late))

    assert outcome(write(tmp_path, {f"trace_rank_{n}": records(n) for n in range(3)})) == ("rank-absent", [2])


def test_py_spy_json_from_a_shell_loop(tmp_path):
    def threads(pid, frame):
        frames = [{"name": frame.function, "filename": frame.file, "line": frame.line}]
        return json.dumps([{"pid": pid, "thread_name": "MainThread", "active": False, "frames": frames}], indent=2)

    write(tmp_path, {"dumps.json": log(threads(7, ALL_REDUCE), threads(8, UPLOAD), threads(9, ALL_REDUCE))})
    assert read_paths([str(tmp_path / "dumps.json")]).verdict().culprit_pids == (8,)


def test_a_run_directory_and_its_bundle_give_the_newest_incident(tmp_path):
    files = {f"incident-{number}/captures.json": stored(culprit) for number, culprit in ((9, 0), (10, 2))}
    run = write(tmp_path / "run", files | {"dump-11/captures.json": stored(1), "attempt-0/rank-0.log": HANG})
    with tarfile.open(tmp_path / "bundle.tar.gz", "w:gz") as bundle:
        bundle.add(run, "run")

    assert outcome(run) == outcome(tmp_path / "bundle.tar.gz") == ("rank-absent", [2])
    assert outcome(run / "incident-9") == ("rank-absent", [0])


def test_an_archive_is_never_extracted(tmp_path):
    with tarfile.open(tmp_path / "logs.tar", "w") as archive:
        member = tarfile.TarInfo(str(tmp_path / "outside.log"))
        member.size = len(HANG)
        archive.addfile(member, io.BytesIO(HANG.encode()))
    assert outcome(tmp_path / "logs.tar") == ("rank-absent", [1])
    assert not (tmp_path / "outside.log").exists()


def test_captures_of_a_later_release_are_refused(tmp_path):
    with pytest.raises(SuperviseError, match="schema 2"):
        outcome(write(tmp_path, {"captures.json": '{"schema": 2, "captures": []}'}))


def test_a_gzip_file_that_was_cut_gives_what_it_has(tmp_path):
    noise = random.Random(1).randbytes(200_000).hex("\n", 40)
    write(tmp_path, {"job.log.gz": gzip.compress((HANG + noise).encode())[:-5000]})
    verdict = read_paths([str(tmp_path / "job.log.gz")]).verdict()
    assert verdict.culprit_ranks == (1,) and "damaged" in verdict.missing[0]


@pytest.mark.parametrize(
    ("content", "note"),
    [(b"", None), (b" \n\n", None), (random.Random(1).randbytes(9000), "binary"), (b"\x80\x02c", "not a Flight")],
    ids=["empty", "blank", "binary", "pickle"],
)
def test_input_with_nothing_in_it(tmp_path, content, note):
    verdict = read_paths([str(write(tmp_path, {"input": content}) / "input")]).verdict()
    assert (verdict.cause, verdict.summary) == ("unknown", "There is nothing to go on in this input.")
    assert not note or note in verdict.missing[0]


@pytest.mark.parametrize(("byte", "note"), [(b"x", "a line of over"), (b"\0", "binary")])
def test_endless_input_is_given_up(byte, note):
    assert note in read_log(itertools.repeat(byte * 65536), "stdin").missing[0]


@pytest.mark.parametrize("name", ["victims print first", "root cause is a waiter", "experts", "segmentation fault"])
def test_the_middle_of_a_long_log_is_read_and_cited_by_line(tmp_path, name):
    filler = "".join(f"INFO cache {n} holds {n * 7} rows\n" for n in range(20_000))
    text = filler + SCENARIOS[name].text + filler
    verdict = read_paths([str(write(tmp_path, {"job.log": text}) / "job.log")]).verdict()

    assert (verdict.cause, list(verdict.culprit_ranks)) == SCENARIOS[name][:2]
    assert verdict.evidence[0].text in text.split("\n")[verdict.evidence[0].line - 1]


def test_stacks_that_span_many_blocks(tmp_path):
    waits = ("all_reduce", "torch/distributed/distributed_c10d.py:2810")
    dumps = [pyspy(pid, ("upload", "fit.py:9") if pid == 2500 else waits) for pid in range(1000, 4000)]
    verdict = read_paths([str(write(tmp_path, {"stacks.txt": log(dumps)}) / "stacks.txt")]).verdict()
    assert [len(group.pids) for group in verdict.stack_groups] == [1, 2999]
    assert verdict.culprit_pids == (2500,)
