"""Bytes as people save them, to text or to blocks of UTF-8 that end with a line."""

import codecs
import json
from collections.abc import Iterable, Iterator
from typing import Any

BLOCK = 128 * 1024
LONGEST_LINE = 32 * 1024 * 1024
_CONTROL = bytes(set(range(1, 32)) - set(b"\b\t\n\v\f\r\x1b\a"))


class NotText(Exception):
    """Why the rest of a source is not worth reading."""


def decode(data: bytes) -> str:
    """UTF-8, -16 or -32. A byte that is none of these is read as Windows wrote it."""
    return data.decode(_encoding(data), "cp1252")


def _encoding(start: bytes) -> str:
    encoding, head = json.detect_encoding(start), start[:64]
    # With no byte order mark, zeros that do not alternate with letters are the hole of a truncated file.
    is_hole = encoding.endswith(("-le", "-be")) and (b"\0\0" in head or 3 * head.count(0) < len(head))
    return "utf-8" if is_hole else encoding


def _as_cp1252(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("cp1252", _as_cp1252)


def blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    pending, unbroken = b"", 0
    for chunk in _as_utf8(_even(chunks)):
        pending += chunk
        ended = b"\n" in chunk or b"\r" in chunk
        unbroken = 0 if ended else unbroken + len(chunk)
        if unbroken > LONGEST_LINE:
            raise NotText(f"it has a line of over {LONGEST_LINE >> 20} MB")
        if len(pending) >= BLOCK:
            cut = pending.rfind(b"\n") + 1 or pending.rfind(b"\r") + 1 or pending.rfind(b" ") + 1 or len(pending)
            yield pending[:cut]
            pending = pending[cut:]
    if pending:
        yield pending


def _even(chunks: Iterable[bytes]) -> Iterator[bytes]:
    pending = b""
    for chunk in chunks:
        pending += chunk
        whole = len(pending) - len(pending) % BLOCK
        yield from (pending[start : start + BLOCK] for start in range(0, whole, BLOCK))
        pending = pending[whole:]
    if pending:
        yield pending


def _as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(chunks, b"")
    if not (encoding := _encoding(first)).startswith("utf-8"):
        decoder = codecs.getincrementaldecoder(encoding)("replace")
        first = decoder.decode(first).encode()
        chunks = (decoder.decode(chunk).encode() for chunk in chunks)
    sample = first[:8192].replace(b"\0", b"")
    if len(sample.translate(None, _CONTROL)) < 0.95 * len(sample):
        raise NotText("it is binary")
    yield first.removeprefix(codecs.BOM_UTF8).replace(b"\0", b"")
    zeros = 0  # a file that was truncated under its writer has a hole
    for chunk in chunks:
        kept = chunk.replace(b"\0", b"") if b"\0" in chunk else chunk
        zeros = 0 if kept else zeros + len(chunk)
        if zeros > LONGEST_LINE:
            raise NotText("it is binary")
        yield kept
