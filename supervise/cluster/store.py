"""The store as the watchdog sees it: calls with deadlines to a sidecar that is replaced when it fails."""

import importlib.util
import os
import select
import shutil
import socket
import sys
import time
from collections.abc import Mapping, Sequence

from supervise import log
from supervise.cluster import sidecar
from supervise.system.helpers import Helper, end_helper, start_helper

LEAN_LOAD_TIMEOUT, WHOLE_LOAD_TIMEOUT = 60.0, 300.0  # torch may come from a cold network filesystem
CONNECT_TIMEOUT = 30.0
SLOWEST_BYTES_PER_SECOND = 1 << 20

SIDECAR_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    "RES_OPTIONS": "timeout:1 attempts:1",  # each connection makes a reverse lookup, and a lost reply would cost 5 s
}
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")


class StoreDown(Exception):
    """The store cannot be used now, and may come back."""


class NoTorch(Exception):
    """It never will."""


class Store:
    """For one thread, but for `kill`. The sidecar dies with the thread that started it."""

    def __init__(
        self, address: tuple[str, int], serve: bool, run_id: str, environ: Mapping[str, str], within: float
    ) -> None:
        self._host = address[0]
        self.address = f"{address[0]}:{address[1]}"
        self._prefix = f"supervise/{run_id}/"  # two jobs given one port must not overwrite each other
        self._arguments = ("serve" if serve else "connect", address[0], str(address[1]))
        self._environment = SIDECAR_VARIABLES | {
            name: value
            for name, value in environ.items()
            if not name.startswith("SUPERVISE_") and name not in (*RANK_VARIABLES, *SIDECAR_VARIABLES)
        }
        self._within = within
        self._lean = True
        self._process: Helper | None = None
        self._requests = self._replies = -1
        self._connected = False
        self._killed = False

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def is_loopback_by_name(self) -> bool:
        """Debian gives a host's own name the address 127.0.1.1, while its peers know it by another."""
        if self._host.startswith(("localhost", "127.", "::1")):
            return False
        with log.suppress(OSError, UnicodeError):
            found = socket.getaddrinfo(self._host, None, type=socket.SOCK_STREAM)
            return str(min(found)[4][0]).startswith(("127.", "::1"))
        return False

    def start(self) -> None:
        """Have a sidecar with torch loaded."""
        while not self._process:
            self._spawn()
            try:
                status, *why = self._call(b"", LEAN_LOAD_TIMEOUT if self._lean else WHOLE_LOAD_TIMEOUT)
            except StoreDown:
                self._lean = False  # perhaps this torch cannot be loaded that way
                raise
            if status != sidecar.OK:
                self.close()
                if not self._lean:
                    raise NoTorch(why[0].decode(errors="replace"))
                self._lean = False

    def exchange(self, writes: Mapping[str, bytes], reads: Sequence[str]) -> dict[str, bytes]:
        self.start()
        keys = [(self._prefix + key).encode(errors="replace") for key in (*writes, *reads)]
        frame = sidecar.encode_frame([b"%d" % len(writes), *writes.values(), *keys])
        within = self._within if self._connected else CONNECT_TIMEOUT
        status, *values = self._call(frame, within + len(frame) / SLOWEST_BYTES_PER_SECOND)
        self._connected = status == sidecar.OK
        if not self._connected:
            raise StoreDown(values[0].decode(errors="replace"))
        return dict(zip(reads, values, strict=True))

    def kill(self) -> None:
        """From any thread: end the sidecar for good, and so any call that waits for it."""
        self._killed = True
        if process := self._process:
            end_helper(process)

    def close(self) -> None:
        process, self._process, self._connected = self._process, None, False
        if process and process.stdin and process.stdout:
            end_helper(process)
            process.stdin.close()
            process.stdout.close()

    def _spawn(self) -> None:
        if self._killed:
            raise StoreDown("it is closed")
        command = [_python(self._environment), sidecar.__file__, *self._arguments, "lean" if self._lean else "whole"]
        try:
            self._process = start_helper(command, self._environment)
        except OSError as error:
            raise StoreDown(f"its sidecar cannot start: {error.strerror}") from None
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin.fileno(), self._process.stdout.fileno()
        os.set_blocking(self._requests, False)

    def _call(self, frame: bytes, within: float) -> list[bytes]:
        deadline = time.monotonic() + within
        received = bytearray()

        def read_exactly(size: int) -> bytes:
            while len(received) < size:
                _wait(self._replies, select.POLLIN, deadline)
                if not (chunk := os.read(self._replies, 1 << 16)):
                    raise BrokenPipeError
                received.extend(chunk)
            data = bytes(received[:size])
            del received[:size]
            return data

        try:
            unsent = memoryview(frame)
            while unsent:
                _wait(self._requests, select.POLLOUT, deadline)
                unsent = unsent[os.write(self._requests, unsent) :]
            return sidecar.read_frame(read_exactly)
        except OSError as error:
            self.close()
            late = isinstance(error, TimeoutError)
            raise StoreDown(f"no answer in {within:.0f}s" if late else "its sidecar died") from None


def _python(environ: Mapping[str, str]) -> str:
    """Installed apart from the job, we borrow the job's torch."""
    if importlib.util.find_spec("torch"):
        return sys.executable
    return shutil.which("python3", path=environ.get("PATH")) or sys.executable


def _wait(descriptor: int, event: int, deadline: float) -> None:
    poller = select.poll()
    poller.register(descriptor, event)
    # The second look is for a sidecar that was suspended along with us.
    if not poller.poll(max(deadline - time.monotonic(), 0) * 1000) and not poller.poll(500):
        raise TimeoutError
