"""Messages for the console, and the debug log, which holds those and more. No call but `render` blocks or imports."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from supervise.probe.errors import note_error as note_error
from supervise.probe.errors import suppress as suppress
from supervise.probe.errors import unlogged

console: Callable[[str], None] = lambda _: None  # noqa: E731 (the watchdog puts its own here)
speaks_for_job = True  # False on all nodes but one, where their consoles end up in one file

_entries: deque[dict[str, Any]] = deque(maxlen=2000)
_topics: set[object] = set()


def info(text: str) -> None:
    console(text)
    _entries.append({"time": time.time(), "level": "info", "event": text})


def info_once(text: str, topic: object = None) -> bool:
    """Once in this process for each topic, which by default is the text. Returns whether this was that once."""
    if is_new := (topic or text) not in _topics:
        _topics.add(topic or text)
        info(text)
    return is_new


def job_info(text: str) -> None:
    """What holds for the whole job."""
    (info if speaks_for_job else debug)(text)


def debug(event: str, /, **fields: Any) -> None:
    _entries.append({**fields, "time": time.time(), "level": "debug", "event": event})


def render(verbose: bool, mask: Callable[[Any], Any]) -> str:
    """The lines since the last call. With `verbose`, the console gets those that it has not had."""
    while unlogged:
        debug("ignored an error", exception=unlogged.popleft())
    if not _entries:
        return ""
    import structlog  # a tenth of a second, so only once the job has been started

    renderer = structlog.dev.ConsoleRenderer(colors=False, exception_formatter=structlog.dev.plain_traceback)
    text = ""
    while _entries:
        entry = mask(_entries.popleft())  # first: a secret that has been quoted matches no longer
        stamp, is_new = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry.pop("time"))), entry["level"] == "debug"
        line = renderer(None, entry["level"], {**entry, "timestamp": stamp})
        text += f"{line}\n"
        if verbose and is_new:
            console(line.removeprefix(f"{stamp} "))
    return text
