"""supervise dump PID"""

from pathlib import Path

import click
import msgspec

from supervise.diagnose.text import render_verdict
from supervise.diagnose.verdict import diagnose_captures
from supervise.errors import SuperviseError
from supervise.parse.masking import mask_record
from supervise.rundir.evidence import write_evidence
from supervise.runtime.dump import capture_live_job


@click.command()
@click.argument("pid", type=click.IntRange(min=1))
@click.option("--json", "as_json", is_flag=True, help="Print the verdict as JSON.")
@click.option("--native", is_flag=True, help="Take native stacks too. This pauses each rank for about a second.")
@click.option("--locals", "variables", is_flag=True, help="Capture local variables with the stacks.")
@click.option("--save", type=click.Path(path_type=Path), metavar="DIR", help="Keep the evidence in this new folder.")
def command(pid: int, as_json: bool, native: bool, variables: bool, save: Path | None) -> None:
    """Capture and diagnose a live job that supervise did not start. Any of its pids will do. It is left running."""
    capture = capture_live_job(pid, native, variables)
    verdict = mask_record(diagnose_captures([capture]))
    click.echo(msgspec.json.format(msgspec.json.encode(verdict)) if as_json else render_verdict(verdict))
    if save:
        try:
            save.mkdir(0o700, parents=True)
            write_evidence(save, [capture], verdict)
        except OSError as error:
            raise SuperviseError(f"--save {save}: {error.strerror}.", "Name a new folder that you may write.") from None
