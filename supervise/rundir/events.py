"""The lines of events.jsonl."""

import datetime
from collections.abc import Mapping
from typing import Any

import msgspec

from supervise.parse.masking import masked_json
from supervise.rundir.layout import SCHEMA


def timestamp(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc).isoformat(timespec="milliseconds")


def event_line(kind: str, when: float, fields: Mapping[str, Any]) -> bytes:
    own = {"schema": SCHEMA, "time": timestamp(when), "event": kind}
    return masked_json({**own, **msgspec.to_builtins(fields, enc_hook=str, str_keys=True), **own}) + b"\n"
