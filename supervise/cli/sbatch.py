"""supervise sbatch: submit a supervised job to SLURM."""

import os
import subprocess
import sys
from typing import Any

import click

from supervise.cli.main import note
from supervise.cli.run import run_options
from supervise.errors import EXIT_NOT_FOUND, SuperviseError
from supervise.platforms.batch_script import read_directives, with_defaults, write_script
from supervise.platforms.job_options import read_job_options


class _SplitAtDashes(click.Command):
    """click drops the `--`, which here parts sbatch's options from the job's command."""

    def parse_args(self, context: click.Context, words: list[str]) -> list[str]:
        at = words.index("--") if "--" in words else len(words)
        rest = super().parse_args(context, words[:at])
        context.params["job_command"] = words[at + 1 :]
        return rest


@click.command(cls=_SplitAtDashes, context_settings={"ignore_unknown_options": True})
@click.option("--print", "only_print", is_flag=True, help="Show the batch script; submit nothing.")
@run_options
@click.argument("sbatch_options", nargs=-1, type=click.UNPROCESSED, metavar="[SBATCH OPTIONS] -- COMMAND...")
def command(only_print: bool, sbatch_options: tuple[str, ...], job_command: list[str], **flags: Any) -> int:
    """Submit COMMAND to SLURM, with a supervisor on each node.

    {nnodes}, {node_rank}, {master_addr} and {master_port} in COMMAND are filled in on each node.
    """
    job = read_job_options(flags, job_command, os.environ)
    directives = with_defaults(read_directives(sbatch_options), job, os.environ)
    script = os.fsencode(write_script(directives, job, sys.executable))
    if not job.options.checkpoint_dir and job.options.max_requeues is None:
        note("without --checkpoint-dir, the job is requeued at its time limit only if it handles SIGUSR1.")
    if only_print:
        for variable in job.secrets:
            note(f"the script holds no secrets: export {variable} where you submit it.")
        click.echo(script, nl=False)
        return 0

    # On the command line as well, since SBATCH_* variables beat a script's lines. --export may hold secrets.
    words = [directive.word for directive in directives if directive.name != "--export"]
    environ = os.environ | job.secrets
    if len(words) < len(directives):
        environ.pop("SBATCH_EXPORT", None)
    try:
        return subprocess.run(["sbatch", *words], input=script, env=environ, check=False).returncode
    except OSError as error:
        raise SuperviseError(
            f"sbatch cannot be run: {error.strerror}.",
            "Run this on a SLURM login node, or add --print to see the script.",
            EXIT_NOT_FOUND,
        ) from None
