"""What supervise adds to the job's environment, and keeps out of it."""

import os
from collections.abc import Mapping
from pathlib import Path

from supervise.config import Options
from supervise.probe.streams import LINE_BUFFERED

JOB_MARK = "SUPERVISE_JOB_MARK"  # finds the job's orphans, should the guardian be killed
_PROBE_SITE = str(Path(__file__).resolve().parent.parent / "probe" / "site")
_WITHHELD = ("SUPERVISE_SECRET", "SUPERVISE_NOTIFY", "SUPERVISE_CHECKPOINT", "SUPERVISE_HANDOVER", "SUPERVISE_PROBE")


def job_environment(
    environ: Mapping[str, str], options: Options, run_dir: Path, attempt: int, address: str
) -> dict[str, str]:
    environment = {name: value for name, value in environ.items() if name not in _WITHHELD}
    environment |= {"SUPERVISE_ATTEMPT": str(attempt), "SUPERVISE_RUN_DIR": str(run_dir), JOB_MARK: address}
    # On a pipe Python would hold back the very lines that show progress.
    if "PYTHONUNBUFFERED" not in environment:
        environment |= {"PYTHONUNBUFFERED": "1", LINE_BUFFERED: "1"}
    if not options.no_probe:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, (_PROBE_SITE, environ.get("PYTHONPATH"))))
        environment |= {"SUPERVISE_PROBE": f"{address}:{os.getpid()}", "SUPERVISE_PROBE_OWNER": "-"}
    return environment
