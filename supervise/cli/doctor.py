"""supervise doctor"""

import os

import click
import msgspec

from supervise.doctor.check import Check, CheckStatus, find_place
from supervise.doctor.checks import examine, find_jobs_python
from supervise.errors import SuperviseError
from supervise.model.durations import parse_duration
from supervise.parse.masking import printable
from supervise.rundir.layout import RUNS

LONGEST_TIMEOUT = 3600
_COLOURS = {
    CheckStatus.OK: "green",
    CheckStatus.SKIPPED: None,
    CheckStatus.WARNING: "yellow",
    CheckStatus.FAILED: "red",
}


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--python", metavar="PATH", help="The job's interpreter. [the one beside torchrun, or on PATH]")
@click.option("--run-dir", metavar="DIR", envvar="SUPERVISE_RUN_DIR", default=RUNS, help="The run directory to try.")
@click.option("--collectives", is_flag=True, help="Also all-reduce over all devices, then pairs. It uses the GPUs.")
@click.option("--timeout", metavar="D", default="20s", help="After which an all-reduce has hung. [20s]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(python: str | None, run_dir: str, collectives: bool, timeout: str, as_json: bool) -> int:
    """Try what will and will not work here, and print the fix for each failure. Exits 1 if anything failed."""
    seconds, place = _read_timeout(timeout), find_place(os.environ)
    interpreter = os.path.expanduser(python) if python else find_jobs_python()
    checks = []
    for check in examine(interpreter, os.path.expanduser(run_dir), seconds if collectives else None, place, os.environ):
        # A path need not be UTF-8, and a program's complaint may hold terminal escapes.
        detail = printable(check.detail.encode(errors="replace").decode())
        checks.append(msgspec.structs.replace(check, detail=detail))
        if not as_json:
            _show(checks[-1])
    failed = [check.name for check in checks if check.status is CheckStatus.FAILED]
    if as_json:
        click.echo(msgspec.json.encode({"schema": 1, "ok": not failed, "platform": place, "checks": checks}))
    else:
        click.echo(f"\nFailed: {', '.join(failed)}." if failed else "\nNothing failed.")
    return 1 if failed else 0


def _read_timeout(text: str) -> float:
    try:
        if 1 <= (seconds := parse_duration(text)) <= LONGEST_TIMEOUT:
            return seconds
        raise ValueError("Give from 1s to 1h.")
    except ValueError as error:
        raise SuperviseError(f"--timeout cannot be {text[:200]!r}.", str(error)) from None


def _show(check: Check) -> None:
    status = click.style(f"{check.status.value:8}", fg=_COLOURS[check.status])
    click.echo(f"{status} {check.name:15} {check.detail}")
    if check.fix:
        click.echo(f"{'':24} {'To have it' if check.status is CheckStatus.SKIPPED else 'Fix'}: {check.fix}")
