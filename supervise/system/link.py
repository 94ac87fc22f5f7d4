"""The watchdog's end of its connection to the guardian."""

import queue
import socket
import threading
from collections.abc import Callable

from supervise import log
from supervise.system import wire
from supervise.system.writer import BoundedWriter

_UNREAD_OUTPUT_BYTES = 32 << 20


class GuardianGone(BaseException):
    """Somebody killed the process that they took for the job. No handler of ordinary errors may swallow this."""


class Link:
    """Answers pings and takes in output on a thread, so that a long capture does not look like a frozen watchdog."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._writer = BoundedWriter(connection.fileno(), 1 << 20)
        self._inbox: queue.SimpleQueue[wire.Message | None] = queue.SimpleQueue()
        self._bytes_in = self._bytes_out = 0
        self.closed = threading.Event()
        # Called on the listening thread, for waits that do not read the inbox. None: the guardian is gone.
        self.on_signal: Callable[[int | None], None] = lambda _: None
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: wire.Message) -> None:
        self._writer.write(wire.encode(message), essential=not isinstance(message, wire.Say))

    def say(self, text: str) -> None:
        self.send(wire.Say(text.encode(errors="replace")))

    def finish(self, exit_code: int) -> None:
        self.send(wire.Finish(exit_code))
        self.flush()

    def flush(self) -> None:
        while self._writer.backlog and not self.closed.wait(0.002):
            pass

    def receive(self, within: float) -> wire.Message | None:
        try:
            message = self._inbox.get(timeout=max(within, 0))
        except queue.Empty:
            return None
        if message is None:
            self._inbox.put(None)
            raise GuardianGone
        if isinstance(message, wire.Output):
            self._bytes_out += len(message.data)
        return message

    def _listen(self) -> None:
        unpacker, gap, buffer = wire.MessageReader(), False, memoryview(bytearray(1 << 18))
        with log.suppress(OSError):
            while size := self._connection.recv_into(buffer):
                for message in unpacker.feed(bytes(buffer[:size])):
                    if isinstance(message, wire.Ping):
                        self.send(message)
                    elif not isinstance(message, wire.Output):
                        self._inbox.put(message)
                        if isinstance(message, wire.Signalled):
                            self.on_signal(message.number)
                    elif self._bytes_in - self._bytes_out > _UNREAD_OUTPUT_BYTES:
                        gap = True
                    else:
                        self._bytes_in += len(message.data)
                        self._inbox.put(wire.Output(message.rank, message.data, gap or message.after_gap))
                        gap = False
        self.closed.set()
        self._inbox.put(None)
        self.on_signal(None)
