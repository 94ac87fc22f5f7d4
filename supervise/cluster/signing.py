"""Signed JSON over a store that anyone can write to: a signature, a line of JSON, and an optional body."""

import hashlib
import hmac
import zlib
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

import msgspec

from supervise import log
from supervise.cluster.messages import SCHEMA
from supervise.model.record import Record
from supervise.model.topology import Topology

Header = TypeVar("Header", bound=Record)

MAGIC = f"supervise/{SCHEMA} ".encode()
SIGNATURE_BYTES = 32
MAX_BODY_BYTES = 7 << 20  # the store refuses values over 8 MiB
MAX_INFLATED_BYTES = 256 << 20

HINTS = {
    "forged": "SUPERVISE_SECRET and --nnodes must be the same on all nodes",
    "replayed": "it is an old one, or two supervisors have the same --node-rank",
    "garbled": "something else writes to the coordinator's port, or the nodes run different versions",
}


class MessageSigner:
    """Signs for one run and one key, so that a message is worth nothing anywhere else. Counts what it ignores."""

    def __init__(self, secret: str, topology: Topology, info: Callable[[str], None]) -> None:
        run = f"{topology.nnodes} {topology.run_id}".encode(errors="surrogateescape")
        self._key = hmac.digest(secret.encode(errors="surrogateescape"), run, hashlib.sha256)
        self._info = info
        self._last_seen: dict[str, int] = {}
        self.ignored: Counter[str] = Counter()

    def wrap(self, key: str, header: Record, body: bytes = b"") -> bytes:
        content = msgspec.json.encode(header) + b"\n" + body
        return MAGIC + self._sign(key, content) + content

    def is_new(self, key: str, value: bytes) -> bool:
        """A value stays in the store until it is overwritten, and is read many times."""
        fingerprint = hash(value)
        new = self._last_seen.get(key) != fingerprint
        self._last_seen[key] = fingerprint
        return new and bool(value)

    def forget(self, key: str) -> None:
        """Have the value under a key count as new once more."""
        self._last_seen.pop(key, None)

    def unwrap(self, key: str, value: bytes, kind: type[Header]) -> tuple[Header, bytes] | None:
        start = len(MAGIC) + SIGNATURE_BYTES
        content = value[start:]
        if not value.startswith(MAGIC) or not content:
            self.ignore("garbled", key)
        elif not hmac.compare_digest(value[len(MAGIC) : start], self._sign(key, content)):
            self.ignore("forged", key)
        else:
            header, _, body = content.partition(b"\n")
            try:
                return msgspec.json.decode(header, type=kind), body
            except ValueError:
                log.note_error()
                self.ignore("garbled", key)
        return None

    def ignore(self, why: str, key: str) -> None:
        self.ignored[why] += 1
        if self.ignored[why] == 1:
            self._info(f"ignored a {why} message ({key}): {HINTS[why]}.")

    def _sign(self, key: str, content: bytes) -> bytes:
        return hmac.digest(self._key, key.encode() + b"\n" + content, hashlib.sha256)


def deflate(value: object) -> bytes:
    return zlib.compress(msgspec.json.encode(value), 3)


def inflate(body: bytes) -> bytes:
    """The JSON in a body. Past the limit it is cut short, and so fails to parse."""
    try:
        return zlib.decompressobj().decompress(body, MAX_INFLATED_BYTES)
    except zlib.error as error:
        raise ValueError(str(error)) from None
