"""`supervise diagnose`: a verdict from logs, pasted dumps or a run directory."""

import gc
import sys
from pathlib import Path

import click
import msgspec

from supervise.diagnose.text import render_verdict
from supervise.errors import SuperviseError
from supervise.report.sources import read_paths


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the verdict as JSON.")
@click.option(
    "--html", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE", help="Also write it as a page."
)
@click.argument("paths", metavar="PATH...", nargs=-1)
def command(paths: tuple[str, ...], as_json: bool, html: Path | None) -> None:
    """Name the cause and the guilty rank from what a job left behind.

    A PATH is a log, a stack dump (py-spy, faulthandler, gdb), a Flight Recorder file, a folder of those, a run
    directory, a gzip or tar archive, or - for standard input. All are taken to be of one job.
    """
    if not paths and (sys.stdin is None or sys.stdin.isatty()):
        raise SuperviseError("Nothing to diagnose.", "Give a log, a dump or a run directory, or - to paste one.")
    if html and html.exists() and any(Path(path).exists() and html.samefile(path) for path in paths):
        raise SuperviseError(f"--html would overwrite {html}, which is being diagnosed.", "Name another file.")
    gc.set_threshold(100_000)  # thousands of ranks' stacks are millions of objects, and none is garbage
    sources = read_paths(paths or ("-",), keep_texts=bool(html))
    verdict = sources.verdict()
    if html:
        from supervise.report import page, summary

        if len(paths) == 1 and Path(paths[0], "run.json").is_file():
            page.write_run_page(html, summary.read_summary(Path(paths[0])))
        else:
            page.write_verdict_page(html, verdict, sources.texts)
    text = msgspec.json.format(msgspec.json.encode(verdict)) + b"\n" if as_json else render_verdict(verdict).encode()
    click.echo(text, nl=False)
