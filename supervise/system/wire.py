"""What the guardian and the watchdog tell each other."""

import struct
from collections.abc import Iterator

import msgspec

_LENGTH = struct.Struct("!I")


class _Tagged(msgspec.Struct, tag=True, array_like=True):
    pass


class Launch(_Tagged):
    """Start the job."""

    command: list[bytes]
    environment: dict[bytes, bytes]
    own_session: bool
    ignored_signals: tuple[int, ...]


class Say(_Tagged):
    """Print this on the console."""

    text: bytes


class IgnoredError(_Tagged):
    """One of the guardian's, for the debug log."""

    traceback: bytes


class Stopping(_Tagged):
    """Should the watchdog die now, the guardian finishes the stop and exits with this."""

    exit_code: int


class Finish(_Tagged):
    """Exit with this."""

    exit_code: int


class Flush(_Tagged):
    """Asks for all the output so far, and comes back behind it."""


class Ping(_Tagged):
    """Sent by the guardian, and sent back."""


class Launched(_Tagged):
    """The job has started."""

    pid: int


class LaunchFailed(_Tagged):
    """It could not."""

    errno: int


class Exited(_Tagged):
    """Its top process has ended."""

    code: int


class Signalled(_Tagged):
    """The guardian got a signal."""

    number: int
    reached_job: bool


class Output(_Tagged):
    """The job wrote this."""

    rank: int | None
    data: bytes
    after_gap: bool = False  # some before it was dropped


class OutputBlocked(_Tagged):
    """The job has to wait for the reader of its output, or no longer has to."""

    blocked: bool


_Order = Launch | Say | Stopping | Finish
_News = Launched | LaunchFailed | Exited | Signalled | Output | OutputBlocked | IgnoredError
Message = _Order | _News | Flush | Ping
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def encode(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


class MessageReader:
    """Splits a stream of bytes into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Message]:
        self._buffer += data
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                return
            message = _decoder.decode(self._buffer[_LENGTH.size : end])
            del self._buffer[:end]
            yield message
