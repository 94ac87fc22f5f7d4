"""events.jsonl, through structlog."""

import contextlib
import datetime
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import msgspec

from supervise.parse.masking import masked_json
from supervise.rundir.layout import SCHEMA


def timestamp(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc).isoformat(timespec="milliseconds")


def event_renderer() -> Callable[[str, float, Mapping[str, Any]], bytes]:
    """Import structlog, which takes a tenth of a second, and return what turns an event into its line."""
    with _without_unused_imports():
        import structlog

    def shape(_logger: Any, _level: str, event: Any) -> Any:
        own = {"schema": SCHEMA, "time": timestamp(event["time"]), "event": event["event"]}
        return {**own, **msgspec.to_builtins(event["fields"], enc_hook=str, str_keys=True), **own}

    logger = structlog.wrap_logger(
        structlog.ReturnLogger(),
        processors=[
            shape,
            structlog.processors.JSONRenderer(lambda event, default: masked_json(event) + b"\n"),
        ],
        wrapper_class=structlog.BoundLogger,
    ).bind()  # once: unbound, it makes a logger for each event, and each is a cycle
    return lambda kind, time, fields: bytes(logger.info(kind, time=time, fields=dict(fields)))


class _OnFirstUse(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


@contextlib.contextmanager
def _without_unused_imports() -> Iterator[None]:
    """structlog imports asyncio, and rich if it can, for features that we do not use: a third of our memory budget."""
    stand_ins: dict[str, Any] = {"rich": None, "better_exceptions": None, "asyncio": _OnFirstUse("asyncio")}
    for name, stand_in in stand_ins.items():
        sys.modules.setdefault(name, stand_in)
    try:
        yield
    finally:
        for name, stand_in in stand_ins.items():
            if sys.modules.get(name, False) is stand_in:
                del sys.modules[name]
