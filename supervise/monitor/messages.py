"""What a hook and a webhook are told."""

import time
from pathlib import Path
from typing import Any

import msgspec

from supervise.model.event import Event
from supervise.model.run import job_name
from supervise.parse.masking import mask_data, printable
from supervise.rundir.events import timestamp
from supervise.rundir.layout import SCHEMA

_LONGEST_LINE = 400
HEADLINES = {
    "incident": "had an incident ({cause})",
    "started": "started",
    "warning": "needs a look",
    "dump": "was dumped and left running",
    "restart": "is being restarted",
    "gave-up": "is down, and supervise gave up",
    "finished": "finished",
    "stopped": "was stopped",
}


def describe_event(happened: Event, root: Path) -> dict[str, Any]:
    """Every field is always there."""
    kind, run, reason, verdict, folder, _ = happened
    attempt = run.attempts[-1] if run.attempts else None
    step = attempt.last_step if attempt else None
    if kind == "incident" and run.incidents and run.incidents[-1].step is not None:
        step = run.incidents[-1].step
    fields = {
        "schema": SCHEMA,
        "event": kind,
        "time": timestamp(time.time()),
        "host": run.host,
        "run_dir": str(root),
        "command": run.command,
        "attempt": attempt.number if attempt else None,
        "step": step,
        "exit_code": run.exit_code,
        "reason": reason,
        "folder": str(folder) if folder else None,
        "verdict": msgspec.structs.replace(verdict, stack_groups=verdict.stack_groups[:20]) if verdict else None,
    }
    event: dict[str, Any] = mask_data(msgspec.to_builtins(fields))
    return {**event, "text": _text(event)}


def _text(event: dict[str, Any]) -> str:
    verdict = event["verdict"] or {}
    what = HEADLINES[event["event"]].format(cause=verdict.get("cause", "unknown"))
    step = "" if event["step"] is None else f" at step {event['step']}"
    code = "" if event["exit_code"] is None else f" Exit code {event['exit_code']}."
    lines = [
        f"[supervise] {job_name(event['command'])} on {event['host']} {what}{step}.{code}",
        verdict.get("summary"),
        verdict.get("where") and f"Where: {verdict['where']}",
        verdict.get("first_error") and f"First error: {verdict['first_error']}",
        event["reason"] and f"Why: {event['reason']}",
        verdict.get("next_steps") and f"Next: {verdict['next_steps'][0]}",
        f"Evidence: {event['folder'] or event['run_dir']}",
    ]
    shown = (printable(" ".join(line.split())) for line in lines if line)
    return "\n".join(line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE] + "…" for line in shown)
