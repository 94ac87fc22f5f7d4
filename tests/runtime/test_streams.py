"""The job's output arrives as it does without supervise."""

import json
import subprocess

import pytest

from tests.harness import python, wait_until

FLOOD = "import os\nprint('step 1', flush=True)\nfor _ in range(100): os.write(1, bytes(1 << 20))\n"


def test_a_reader_that_stalls_loses_nothing_and_the_job_is_not_taken_for_hung(bench):
    run = bench.start(python(FLOOD), "--timeout", "2s", stdout=subprocess.PIPE)
    run.wait_for("has waited [4-9].*s for its output to be read")
    assert len(run.process.stdout.read()) == 7 + (100 << 20)
    assert run.expect(0).folders("incident") == []


def test_a_job_that_is_blocked_on_a_pipe_of_its_own_is_not_taken_for_hung(bench):
    reader = "until [ -e go ]; do sleep 0.5; done; wc -c"
    run = bench.start(
        ["sh", "-c", f'"$@" | ({reader})', "-", *python(FLOOD)], "--timeout", "2s", "--startup-timeout", "2s"
    )
    run.wait_for("has waited [4-9].*s for its output to be read")
    (bench.folder / "go").touch()
    assert int(run.expect(0).stdout) == 7 + (100 << 20)


def test_a_reader_that_has_gone_does_not_break_the_job(bench):
    run = bench.start(python(FLOOD + "open('finished', 'w')"), stdout=subprocess.PIPE)
    run.process.stdout.close()
    run.expect(0)
    assert (bench.folder / "finished").exists()


WORKERS = """
import json, multiprocessing, os, sys
def work(worker):
    for i in range({lines}):
        line = json.dumps([worker, i, "x" * {width}])
        {how}
with multiprocessing.Pool(4) as pool: pool.map(work, range(4), 1)
"""


@pytest.mark.parametrize(
    ("how", "width", "lines"),
    [
        ("print(line, flush=True)", 10, 5000),
        ("print(line, file=sys.stderr)", 10, 5000),
        ("print(line + os.linesep + line, flush=True)", 10, 5000),
        ("print(line, flush=True)", 6000, 1000),
        ("sys.stdout.write(line + os.linesep); sys.stdout.flush()", 400_000, 20),
    ],
)
def test_lines_of_several_processes_stay_whole_and_in_order(bench, how, width, lines):
    bench.environment.pop("PYTHONUNBUFFERED", None)
    run = bench.run(python(WORKERS.format(how=how, width=width, lines=lines)), stderr=subprocess.STDOUT)
    printed = [json.loads(line) for line in run.stdout.splitlines() if not line.startswith("[supervise]")]
    for worker in range(4):
        assert list(dict.fromkeys(i for who, i, _ in printed if who == worker)) == list(range(lines))


@pytest.mark.parametrize(
    ("options", "text"), [([], "'a line'"), (["-u"], "'a line', end=''")], ids=["default", "unbuffered on request"]
)
def test_output_shows_without_a_flush(bench, options, text):
    bench.environment.pop("PYTHONUNBUFFERED", None)
    program, *code = python(f"import time; print({text}); time.sleep(600)")
    run = bench.start([program, *options, *code], "--startup-timeout", "1h")
    wait_until(lambda: "a line" in run.stdout)


@pytest.mark.parametrize("call", ["os.fsync(1)", "os.fdatasync(sys.stdout)"])
def test_a_sync_puts_the_output_in_its_file_and_fails_only_where_it_did(bench, call):
    code = f"import os, sys\nprint('x' * 99_999, end='', flush=True); {call}\n"
    code += "sys.exit(os.path.getsize('console-0.out') != 99_999)"
    bench.run(python(code))
    into_a_pipe = bench.start(python(code), stdout=subprocess.PIPE)
    into_a_pipe.process.communicate()
    assert "Invalid argument" in into_a_pipe.expect(1).stderr
