"""A verdict as text: a few lines for the console, one screen for report.txt."""

import textwrap

from supervise.diagnose.wording import label, shorten
from supervise.model.verdict import Cause, StackGroup, Verdict
from supervise.parse.masking import mask, printable

WIDTH = 110
_MAX_GROUPS = 6
_MAX_CITATIONS = 5
_MAX_MISSING = 3


def render_brief(verdict: Verdict) -> list[str]:
    """The summary first; for a crash, the first error last."""
    lines = [verdict.summary, *(f"    {row}" for row in _stack_rows(verdict.stack_groups, 4))]
    lines += [f"    {step}" for step in verdict.next_steps[:1]]
    if verdict.first_error:
        whose = f" ({_culprits(verdict)})" if _culprits(verdict) else ""
        lines.append(f"    First error{whose}: {verdict.first_error}")
    return [_safe(line) for line in lines]


def render_verdict(verdict: Verdict) -> str:
    lines = [f"{verdict.cause.value.upper()} ({verdict.confidence} confidence)", *_wrap(verdict.summary, "", ""), ""]
    if verdict.cause is not Cause.NONE:
        lines.append(f"Culprit      {_culprits(verdict) or 'nobody is singled out'}")
    if verdict.where:
        lines.append(f"Where        {verdict.where}")
    if verdict.first_error and verdict.first_error not in verdict.summary:
        lines += _wrap(verdict.first_error, "First error  ", " " * 13)
    sections = {
        "Stacks": [f"  {row}" for row in _stack_rows(verdict.stack_groups, _MAX_GROUPS)],
        "Evidence": [
            shorten(f"  {cite.source}:{cite.line}: {_safe(cite.text)}", 2 * WIDTH)
            for cite in verdict.evidence[:_MAX_CITATIONS]
        ],
        "Profiles": [f"  {path}" for path in verdict.profiles[:_MAX_MISSING]],
        "Missing": [line for note in verdict.missing[:_MAX_MISSING] for line in _wrap(note, "  ", "  ")],
        "Next": [line for n, step in enumerate(verdict.next_steps, 1) for line in _wrap(step, f"  {n}. ", " " * 5)],
    }
    for title, body in sections.items():
        lines += [*([""] if lines[-1] else []), title, *body] if body else []
    return "".join(f"{_safe(line)}\n" for line in lines).rstrip() + "\n"


def _safe(line: str) -> str:
    return printable(mask(line.replace("\n", " ")))


def _wrap(text: str, first: str, rest: str) -> list[str]:
    return textwrap.wrap(
        _safe(text), WIDTH, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )


def _culprits(verdict: Verdict) -> str:
    few = len(verdict.culprit_ranks) <= 2
    parts = [label("rank", verdict.culprit_ranks), shorten(", ".join(verdict.culprit_hosts), 60)]
    parts += [label("pid", verdict.culprit_pids), *verdict.culprit_gpus[:2]] if few else []
    return ", ".join(filter(None, parts))


def _stack_rows(groups: tuple[StackGroup, ...], most: int) -> list[str]:
    """A row for each place: who, the user's own line, and what it called."""
    places: dict[tuple[bool, str, str], list[StackGroup]] = {}
    for group in groups:
        places.setdefault((group.suspect, group.where or "", group.doing), []).append(group)
    rows = []
    for (_, where, doing), same in list(places.items())[:most]:
        ranks, pids = (tuple(n for group in same for n in getattr(group, field)) for field in ("ranks", "pids"))
        rows.append((label("rank", ranks) or label("pid", pids) or "unnamed", where, shorten(doing, 60)))
    widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
    lines = [f"{who:{widths[0]}}  {where:{widths[1]}}  {doing}".rstrip() for who, where, doing in rows]
    return lines + ([f"and {len(places) - most} more places"] if len(places) > most else [])
