"""No secret reaches anything that a real run writes or sends."""

import gzip

from tests.harness import SUPERVISE, python

JOB = """
import os, sys, time
print("step 1")
time.sleep(3)
print(sys.argv[2], sys.argv[3][11:], sys.argv[5][3:], os.environ["SET_BY_THE_WRAPPER_KEY"], "ghp_" + "0kaeL"[::-1] * 6)
raise ValueError(f"no access with {os.environ['BLOB_KEY']} or {os.environ['DB_URL'].split(':')[2][:-5]}")
"""


def test_a_crash_that_prints_its_secrets(bench):
    (bench.folder / "wrapper").write_text('SET_BY_THE_WRAPPER_KEY=Leak1x2y3z4 exec "$@"')
    arguments = ["--vendor-key", "Leak2x3y4z5", "logger.key=Leak3x4y5z6", "--user", "me:Leak4x5y6z7"]
    secrets = {"BLOB_KEY": "/Leak5x6y7z8+==", "DB_URL": "mysql://me:Leak6x7y8z9@db/x"}
    in_a_pod = {"JOB_COMPLETION_INDEX": "0", "SUPERVISE_TERMINATION_LOG": "termination"}
    job = ["sh", "wrapper", *python(JOB, *arguments)]
    run = bench.run(job, "--on-event", "cat >> events", "--timeout", "1m", env=secrets | in_a_pod, exit_code=1)
    bench.spawn([*SUPERVISE, "report", "run", "--bundle", "bundle.gz", "--html", "page.html"]).expect(0)

    assert run.stdout.count("Leak") == 10  # the job's own output is not ours to change
    assert b"no access with ***" in (bench.folder / "termination").read_bytes()
    written = [bench.folder / name for name in ("termination", "events", "bundle.gz", "page.html")]
    for path in [*written, *(path for path in run.run_dir.rglob("*") if path.is_file())]:
        data = path.read_bytes()
        assert b"Leak" not in (gzip.decompress(data) if path.suffix == ".gz" else data), path
    assert "Leak" not in run.stderr[run.stderr.index("CRASH") :]
