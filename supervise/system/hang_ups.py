"""Tells at once that a socket's peer has gone, without waking for what it sends."""

import contextlib
import select
import socket
import threading
from collections.abc import Callable


class HangUps:
    """Lasts as long as the process. A socket that is closed drops out by itself."""

    def __init__(self, tell: Callable[[], None]) -> None:
        self._tell = tell
        self._epoll = select.epoll()
        threading.Thread(target=self._listen, name="hang-ups", daemon=True).start()

    def watch(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            self._epoll.register(connection, select.EPOLLRDHUP | select.EPOLLONESHOT)

    def _listen(self) -> None:
        while self._epoll.poll():
            self._tell()
