"""Tracebacks of the errors that are handled and ignored, for the debug log. The watchdog uses this too."""

from __future__ import annotations

import collections
import contextlib
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

unlogged: collections.deque[str] = collections.deque(maxlen=256)
_counts: collections.Counter[object] = collections.Counter()


def note_error(error: BaseException | None = None) -> None:
    """By default the one being handled. One that repeats at a place is noted the 1st, 10th, 100th... time.

    It keeps no frame, which may hold a tensor, and reads no source file, which may block.
    """
    error = error or sys.exc_info()[1]
    if error is None or isinstance(error, BlockingIOError) or (entry := error.__traceback__) is None:
        return
    place = entry.tb_frame.f_code, entry.tb_lineno, type(error)
    _counts[place] = count = _counts[place] + 1
    if str(count).rstrip("0") == "1":
        lines = [f"Traceback (occurrence {count}):"]
        while entry:
            code = entry.tb_frame.f_code
            lines.append(f'  File "{code.co_filename}", line {entry.tb_lineno}, in {code.co_name}')
            entry = entry.tb_next
        with contextlib.suppress(Exception):  # a library's __str__ may raise
            lines.append(f"{type(error).__name__}: {str(error)[:1000]}")
        unlogged.append("\n".join(lines))


class suppress(contextlib.suppress):
    """contextlib's, but it leaves a trace."""

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        if ignored := bool(super().__exit__(kind, error, traceback)):
            note_error(error)
        return ignored
