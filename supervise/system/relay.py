"""Passes the job's output on: to the console in whole lines, and to the watchdog in batches. None is dropped."""

import contextlib
import functools
import os
import selectors
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from supervise import log
from supervise.system.beat import next_beat
from supervise.system.console import Console, Stream, file_identity
from supervise.system.wire import Message, Output, OutputBlocked

_READ_BYTES = 1 << 18
_BATCH_BYTES = 1 << 20
_BATCH_SECONDS = 0.5
_ROOM_CHECK_SECONDS = 0.02
# How long the rest of a line is waited for. After a large read it was the full pipe that cut the line.
_LINE_SECONDS, _CUT_LINE_SECONDS, _LARGE_READ_BYTES = 0.05, 2.0, 2048
_LONGEST_LINE_BYTES = 4 << 20
_MAX_UNRANKED_CHANNELS = 64  # a user's pipes shrink once together they pass 64 MiB


class _Channel(NamedTuple):
    stream: Stream
    rank: int | None
    identity: tuple[int, int]  # of the job's end


class Relay:
    """Copies the job's output to the console and to the watchdog."""

    def __init__(
        self, console: Console, selector: selectors.BaseSelector, address: str, deliver: Callable[[Message], bool]
    ) -> None:
        self._console = console
        self._selector = selector
        self._deliver = deliver
        self._channels: dict[int, _Channel] = {}
        self._left_open: dict[int, _Channel] = {}
        self._batch: dict[int | None, list[bytes]] = {}
        self._batch_bytes = 0
        self._gap = False
        self._buffer = memoryview(bytearray(_READ_BYTES))  # os.read would map and unmap as much for every line
        self._batch_due: float | None = None
        self._unfinished: dict[int, tuple[bytes, float]] = {}  # by channel: a line's start, and when it must go
        self._paused: set[int] = set()  # channels whose stream has no room
        with log.suppress(OSError):  # without it ranks share the launcher's channels
            listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
            listener.bind(f"\0{address}-output")
            listener.listen(1024)
            selector.register(listener, selectors.EVENT_READ, functools.partial(self._accept, listener))

    def open_channel(self, stream: Stream, rank: int | None) -> int:
        """The job's end of a new channel, for the caller to close."""
        ours, theirs = stream.open_stand_in()
        os.set_blocking(ours, False)
        self._channels[ours] = _Channel(stream, rank, file_identity(theirs))
        self._selector.register(ours, selectors.EVENT_READ, functools.partial(self._pass_on, ours))
        return theirs

    def resize(self) -> None:
        for descriptor, channel in self._channels.items():
            channel.stream.copy_size_to(descriptor)

    @property
    def due(self) -> float | None:
        """When `attend` has something to do."""
        times = [when for descriptor, (_, when) in self._unfinished.items() if descriptor not in self._paused]
        times += [time.monotonic() + _ROOM_CHECK_SECONDS] if self._paused else []
        return min(filter(None, (self._batch_due, *times)), default=None)

    def attend(self) -> None:
        now = time.monotonic()
        for descriptor in [one for one in self._paused if self._channels[one].stream.room]:
            self._paused.remove(descriptor)
            self._selector.register(descriptor, selectors.EVENT_READ, functools.partial(self._pass_on, descriptor))
            if not self._paused:
                self._deliver(OutputBlocked(False))
            if descriptor in self._unfinished:
                self._unfinished[descriptor] = self._unfinished[descriptor][0], now + _CUT_LINE_SECONDS
        for descriptor, (_, when) in list(self._unfinished.items()):
            if now >= when and descriptor not in self._paused:
                self._finish_line(descriptor)
        if self._batch_due is not None and now >= self._batch_due:
            self._send_batch()

    def drain(self) -> None:
        """Pass on what has been written so far, ranks before their launcher. Bounded, as a writer may be alive."""
        for descriptor, channel in reversed(list(self._channels.items())):
            left = _READ_BYTES  # all that a channel holds
            while left >= 0 and (size := self._read(descriptor, channel, _READ_BYTES)):
                left -= size
        self._send_batch()

    def stop_reading(self) -> None:
        self.drain()
        for descriptor in self._channels.keys() - self._paused:
            self._selector.unregister(descriptor)
        self._paused.clear()
        for descriptor in list(self._unfinished):
            self._finish_line(descriptor)
        self._left_open, self._channels = self._channels, {}

    def hand_over(self) -> None:
        """A process that outlives us would die of its next write. A `cat` takes our place for as long as it writes."""
        for descriptor, channel in self._left_open.items():
            with log.suppress(OSError):
                os.set_blocking(descriptor, True)
                subprocess.Popen(
                    ["cat"],
                    env={},
                    stdin=descriptor,
                    stdout=channel.stream.descriptor,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                    preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ()),
                ).returncode = 0  # nobody waits for it

    def _send_batch(self) -> None:
        for rank, pieces in self._batch.items():
            self._gap = not self._deliver(Output(rank, b"".join(pieces), self._gap))
        self._batch, self._batch_bytes, self._batch_due = {}, 0, None

    def _pass_on(self, descriptor: int) -> None:
        if not (channel := self._channels.get(descriptor)) or descriptor in self._paused:
            return
        if room := channel.stream.room:
            self._read(descriptor, channel, max(room, _LARGE_READ_BYTES))
            return
        if not self._paused:
            self._deliver(OutputBlocked(True))
        self._paused.add(descriptor)
        self._selector.unregister(descriptor)

    def _read(self, descriptor: int, channel: _Channel, most: int) -> int:
        try:
            data = bytes(self._buffer[: os.readv(descriptor, [self._buffer[:most]])])
        except BlockingIOError:
            return 0
        except OSError:  # a terminal's way to say that the last writer has left
            log.note_error()
            data = b""
        if not data:
            self._close(descriptor)
            return 0
        self._write_lines(descriptor, channel.stream, data)
        self._batch.setdefault(channel.rank, []).append(data)
        self._batch_bytes += len(data)
        self._batch_due = self._batch_due or next_beat(time.monotonic(), _BATCH_SECONDS)
        if self._batch_bytes >= _BATCH_BYTES:
            self._send_batch()
        return len(data)

    def _write_lines(self, descriptor: int, stream: Stream, data: bytes) -> None:
        """The start of a line waits for its end, or another channel's line would land inside it."""
        start, due = self._unfinished.pop(descriptor, (b"", 0.0))
        end = len(data) if len(start) > _LONGEST_LINE_BYTES else data.rfind(b"\n") + 1
        if end:
            stream.write(start + data[:end])
            start, due = b"", 0.0
        if end < len(data):
            wait = _CUT_LINE_SECONDS if len(data) >= _LARGE_READ_BYTES else _LINE_SECONDS
            self._unfinished[descriptor] = start + data[end:], due or time.monotonic() + wait

    def _finish_line(self, descriptor: int) -> None:
        if unfinished := self._unfinished.pop(descriptor, None):
            self._channels[descriptor].stream.write(unfinished[0])

    def _close(self, descriptor: int) -> None:
        self._finish_line(descriptor)
        del self._channels[descriptor]
        if descriptor not in self._paused:
            self._selector.unregister(descriptor)
        elif len(self._paused) == 1:
            self._deliver(OutputBlocked(False))
        self._paused.discard(descriptor)
        os.close(descriptor)

    def _accept(self, listener: socket.socket) -> None:
        with log.suppress(OSError):
            probe, _ = listener.accept()
            probe.setblocking(False)
            self._selector.register(probe, selectors.EVENT_READ, functools.partial(self._answer, probe))

    def _answer(self, probe: socket.socket) -> None:
        """A probe shows descriptors of its process, and only those that are our channels are served."""
        self._selector.unregister(probe)
        with probe, contextlib.ExitStack() as closing, log.suppress(OSError, ValueError):
            request, shown, _, _ = socket.recv_fds(probe, 9, 2)
            for descriptor in shown:
                closing.callback(os.close, descriptor)
            ours = {channel.identity: descriptor for descriptor, channel in self._channels.items()}
            descriptors = [ours.get(file_identity(descriptor), -1) for descriptor in shown]
            channels = [self._channels.get(descriptor) for descriptor in descriptors]
            if any(channels):  # what it has written comes first
                self.drain()
            for descriptor in descriptors:
                self._finish_line(descriptor)
            if request == b"sync":
                for channel in filter(None, channels[:1]):
                    channel.stream.sync(functools.partial(_tell_errno, probe.dup()))
            elif request != b"own":
                self._separate(probe, channels, int(request))
            elif len(self._channels) < _MAX_UNRANKED_CHANNELS:
                self._separate(probe, channels, next((one.rank for one in channels if one), None))

    def _separate(self, probe: socket.socket, shown: Sequence[_Channel | None], rank: int | None) -> None:
        """The answer has a byte for each that was shown: the place of its replacement among those sent, or 255."""
        distinct = list(dict.fromkeys(channel.stream for channel in shown if channel))
        with contextlib.ExitStack() as closing:
            replacements = []
            for stream in distinct:
                replacements.append(self.open_channel(stream, rank))
                closing.callback(os.close, replacements[-1])
            places = bytes(distinct.index(channel.stream) if channel else 255 for channel in shown)
            socket.send_fds(probe, [places], replacements)


def _tell_errno(probe: socket.socket, number: int) -> None:
    with probe, log.suppress(OSError):
        probe.send(bytes([number]), socket.MSG_NOSIGNAL)
