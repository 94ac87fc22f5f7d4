"""supervise checkpoints DIR"""

import json
import os
import sys
from collections.abc import Sequence

import click
import msgspec

from supervise.checkpoints.choosing import Choice, choose
from supervise.checkpoints.contents import State
from supervise.checkpoints.listing import choose_here, list_checkpoints
from supervise.checkpoints.ownership import home_of
from supervise.errors import SuperviseError
from supervise.model.run import Checkpoint
from supervise.parse.masking import printable


@click.command()
@click.argument("directory", metavar="DIR")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
@click.option("--newest", is_flag=True, help="Print only the path that a start would go on from; exit 1 if none.")
@click.option(
    "--checkpoint-marker",
    "marker",
    metavar="NAME",
    envvar="SUPERVISE_CHECKPOINT_MARKER",
    help="A file that the job writes last into each checkpoint folder.",
)
def command(directory: str, as_json: bool, newest: bool, marker: str | None) -> int:
    """List the checkpoints at any depth of DIR, newest first, and why each is complete or not. Changes nothing."""
    root = os.path.abspath(directory)
    if not os.path.isdir(root):
        problem = "is not a folder" if os.path.lexists(root) else "does not exist"
        raise SuperviseError(f"{directory} {problem}.", "Give the folder that the job saves its checkpoints in.")
    try:
        if newest:
            return _print_newest(choose_here(root, marker), root, as_json)
        judged = list_checkpoints(root, marker)
    except OSError as error:
        problem = f"{error.filename or directory} cannot be read: {error.strerror}."
        raise SuperviseError(problem, "Check its permissions and its filesystem.") from None
    if as_json:
        _print_json([one.record(root) for one in judged])
    else:
        _print_table([one.record("") for one in judged])
        homes = {home_of(one.path) for one in judged if one.state is State.COMPLETE}
        if len(homes) > 1:
            click.echo("These lie in several folders. A start takes only its own job's; what follows is of them all.")
        click.echo(_shown(_outlook(choose(judged), directory)))
    return 0


def _print_newest(choice: Choice, root: str, as_json: bool) -> int:
    if choice.chosen is None:
        click.echo(_shown(_outlook(choice, root)), err=True)
        if as_json:
            _print_json([])
        return 1
    path = os.path.normpath(os.path.join(root, choice.chosen.path))
    if as_json:
        _print_json([msgspec.structs.replace(choice.chosen, path=path)])
    else:
        sys.stdout.buffer.write(os.fsencode(path) + b"\n")
    return 0


def _print_json(checkpoints: Sequence[Checkpoint]) -> None:
    click.echo(json.dumps([msgspec.structs.asdict(checkpoint) for checkpoint in checkpoints], indent=2))


def _shown(text: str) -> str:
    """A file's name may hold any bytes."""
    return printable(text.encode(errors="backslashreplace").decode()).replace("\n", "\\n")


def _print_table(checkpoints: Sequence[Checkpoint]) -> None:
    """Plain columns, never wrapped or cut, so that a path can be copied."""
    if not checkpoints:
        return
    rows = [("PATH", "STEP", "FORMAT", "STATE", "WHY")]
    for one in checkpoints:
        step = "-" if one.step is None else f"{'' if one.exact else '#'}{one.step}"
        rows.append((_shown(one.path), step, one.format, one.state, _shown(one.reason)))
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    for path, step, format, state, reason in rows:
        click.echo(f"{path:{widths[0]}}  {step:>{widths[1]}}  {format:{widths[2]}}  {state:{widths[3]}}  {reason}")
    click.echo()


def _outlook(choice: Choice, directory: str) -> str:
    if choice.refusal:
        return f"A start would be refused: {choice.refusal[0]}"
    aside = f"set aside {', '.join(choice.to_set_aside)} and " if choice.to_set_aside else ""
    if choice.chosen:
        return f"A start would {aside}go on from {choice.chosen.path}."
    return f"No complete checkpoint in {directory}. A start would {aside}begin from scratch."
