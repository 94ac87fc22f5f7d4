"""supervise report"""

from pathlib import Path

import click
import msgspec

from supervise.cli.main import note
from supervise.errors import SuperviseError
from supervise.parse.masking import masked_json
from supervise.report.export import exported
from supervise.report.summary import read_summary
from supervise.rundir.reader import find_run

_FILE = click.Path(path_type=Path, dir_okay=False)


@click.command()
@click.argument("run_dir", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print the whole report as JSON.")
@click.option("--markdown", is_flag=True, help="Print the whole report as Markdown.")
@click.option("--html", metavar="FILE", type=_FILE, help="Write one page that works offline.")
@click.option("--bundle", metavar="FILE", type=_FILE, help="Write a .tar.gz for a bug report, with secrets masked.")
def command(run_dir: str | None, as_json: bool, markdown: bool, html: Path | None, bundle: Path | None) -> None:
    """Tell what happened in a run, who did it, what it cost and what to do next. RUN_DIR defaults to the latest."""
    if as_json and markdown:
        raise SuperviseError("--json and --markdown would both print.", "Give one of them.")
    root = find_run(run_dir)
    summary = read_summary(root)
    if html:
        from supervise.report.page import write_run_page

        write_run_page(html, summary)
        note(f"wrote {click.format_filename(html)}")
    if bundle:
        from supervise.report.bundle import write_bundle

        with exported(bundle) as file:
            write_bundle(file, root, summary)
        note(f"wrote {click.format_filename(bundle)}. Secrets are masked by pattern: look inside before you post it.")
    if as_json:
        click.echo(msgspec.json.format(masked_json(summary)))
    elif markdown:
        from supervise.report.markdown import render_markdown

        click.echo(render_markdown(summary).encode(), nl=False)
    elif not html and not bundle:
        from supervise.report.screen import print_summary

        print_summary(summary)
