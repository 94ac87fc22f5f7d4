"""The report for a terminal: one screen."""

import io
import shlex
import sys
from collections.abc import Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from supervise.diagnose.wording import shorten
from supervise.parse.masking import printable
from supervise.report.summary import Case, Moment, Story
from supervise.report.wording import clock, cost_figures, count, name_culprits, tell_recurrence

MOST_MOMENTS = 12
MOST_VERDICTS = 3
_COLOURS = {"finished": "green", "running": "cyan", "signalled": "yellow", "expiring": "yellow"}
_MINOR = ("dump", "warning", "snooze")


def terminal() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a login node's locale may be ASCII
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000  # a pipe gets whole lines, which grep can match
    return console


def shown(text: str, style: str = "", most: int = 600) -> Text:
    """The job's text as one harmless line."""
    return Text(printable(shorten(" ".join(text.split()), most)), style=style)


def print_story(story: Story) -> None:
    console = terminal()
    with console.capture() as captured:
        console.print(Group(*_parts(story)))
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _parts(story: Story) -> Iterator[RenderableType]:
    yield shown(story.outcome, f"bold {_COLOURS.get(story.state, 'red')}")
    rows = [("Command", shown(shlex.join(story.command), most=200))] if story.command else []
    rows.append(("Run", shown(story.run_dir + (f" on {story.host}" if story.host else ""))))
    rows.append(("Time", Text(", ".join(f"{figure} {label}" for figure, label in cost_figures(story.costs)))))
    for found in story.recurrences[:4]:
        rows.append(("Pattern", shown(tell_recurrence(found, len(story.incidents)), "yellow")))
    if len(story.incidents) > 1 and not story.recurrences:
        rows.append(("Pattern", Text("No rank, GPU, node or step recurs.")))
    yield _grid([*rows, *(("Missing", shown(gap)) for gap in story.gaps)])
    yield from _verdicts(story)
    if story.timeline:
        yield Text(f"\nTimeline ({clock(story.ended, '%Z')})", style="bold")
        yield _grid(list(_timeline(story.timeline)))


def _verdicts(story: Story) -> Iterator[RenderableType]:
    """Newest first. Incidents with the same cause, culprit and line are told once."""
    alike: dict[object, list[Case]] = {}
    for case in reversed(story.cases):
        alike.setdefault((case.verdict.cause, case.verdict.culprit_ranks, case.verdict.where), []).append(case)
    for place, (case, *earlier) in enumerate(list(alike.values())[:MOST_VERDICTS]):
        verdict = case.verdict
        again = f" ({count(len(earlier), 'earlier incident')} like it)" if earlier else ""
        yield Text.assemble(
            "\n", (f"{case.folder}: {verdict.cause.value}", "bold"), f", {verdict.confidence} confidence{again}"
        )
        rows = [("What", verdict.summary), ("Who", name_culprits(verdict)), ("Where", verdict.where)]
        rows += [("Error", verdict.first_error), *(("Next", step) for step in verdict.next_steps[: 1 if place else 3])]
        rows += [("Profile", path) for path in verdict.profiles[:2]]
        yield _grid([(label, shown(text)) for label, text in rows if text])
    if rest := sum(map(len, list(alike.values())[MOST_VERDICTS:])):
        yield Text(f"\n{count(rest, 'earlier incident')}: see --markdown or --html.", style="dim")


def _timeline(moments: Sequence[Moment]) -> Iterator[tuple[str, Text]]:
    kept = list(moments)
    if len(kept) > MOST_MOMENTS:
        kept = [moment for moment in moments if moment.kind not in _MINOR] or kept
    if len(kept) > MOST_MOMENTS:
        kept = kept[:1] + kept[1 - MOST_MOMENTS :]
    for moment in kept:
        yield clock(moment.time), shown(moment.text, "red" if moment.kind == "incident" else "", most=200)
    if len(kept) < len(moments):
        yield "", Text(f"{len(moments) - len(kept)} more: see --markdown or --html.", style="dim")


def _grid(rows: Sequence[tuple[str, Text]]) -> Table:
    table = Table.grid(padding=(0, 2, 0, 0))
    table.add_column(style="dim", no_wrap=True, min_width=9)
    table.add_column(overflow="fold")
    for label, text in rows:
        table.add_row(f"  {label}", text)
    return table
