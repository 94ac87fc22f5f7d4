"""How the guardian starts the job: anew, or by releasing a launcher that stands by."""

import contextlib
import errno
import json
import os
import signal
import socket
import subprocess
from collections.abc import Collection, Mapping, Sequence

from supervise.probe.standby import CONNECTION
from supervise.system import linux
from supervise.system.wire import Launch


class Spawner:
    def __init__(self, inherited_mask: Collection[int]) -> None:
        self.standby: int | None = None  # not yet reaped, so the pid is still its own
        self._inherited_mask = inherited_mask
        self._held: tuple[socket.socket, Mapping[bytes, bytes]] | None = None  # with the standby's environment

    def launch(self, order: Launch, stdout: int, stderr: int) -> int:
        if (pid := self._release(order, stdout, stderr)) is not None:
            return pid
        self.dismiss()
        try:
            return self._start(order, order.command, order.environment, stdout, stderr)
        except OSError as error:
            if error.errno != errno.ENOEXEC or not _is_text(order.command[0]):
                raise
        # A script with no #! line, as a shell runs it.
        return self._start(order, [b"/bin/sh", *order.command], order.environment, stdout, stderr)

    def stand_by(self, order: Launch) -> int | None:
        self.dismiss()
        with contextlib.suppress(OSError):
            ours, theirs = socket.socketpair()
            with theirs:
                theirs.set_inheritable(True)
                environment = order.environment | {CONNECTION.encode(): b"%d" % theirs.fileno()}
                # Through env, so that a Python on a stalled filesystem holds up neither us nor the job's output.
                command = [b"/usr/bin/env", *order.command]
                self.standby = self._start(order, command, environment, subprocess.DEVNULL, subprocess.DEVNULL)
            self._held = ours, order.environment
            return self.standby
        return None

    def dismiss(self) -> None:
        if self._held:
            self._held[0].close()
            self._held = None
        if self.standby is not None:
            os.kill(self.standby, signal.SIGKILL)

    def _release(self, order: Launch, stdout: int, stderr: int) -> int | None:
        if self._held is None or self.standby is None:
            return None
        connection, environment = self._held
        message = _encode_release(order, environment)
        try:
            connection.setblocking(False)
            if socket.send_fds(connection, [message], [stdout, stderr]) < len(message):
                return None
        except OSError:
            return None
        connection.close()
        pid, self.standby, self._held = self.standby, None, None
        os.kill(pid, signal.SIGCONT)
        return pid

    def _start(
        self, order: Launch, command: Sequence[bytes], environment: Mapping[bytes, bytes], stdout: int, stderr: int
    ) -> int:
        def prepare_child() -> None:
            # The last resort, should both of our processes be killed at once.
            linux.signal_me_when_parent_dies(signal.SIGTERM)
            for number in order.ignored_signals:
                signal.signal(number, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._inherited_mask)

        child = subprocess.Popen(
            command,
            env=environment,
            stdout=stdout,
            stderr=stderr,
            close_fds=False,  # MPI and the shell's <(...) hand the job further descriptors
            start_new_session=order.own_session,
            preexec_fn=prepare_child,
        )
        child.returncode = 0  # the guardian is the one reaper; Popen must never wait
        return child.pid


def _encode_release(order: Launch, before: Mapping[bytes, bytes]) -> bytes:
    """Only the variables that differ, so that what Python or torch has set since stays set."""
    after = order.environment
    changes = {
        name.decode("latin-1"): after[name].decode("latin-1") if name in after else None
        for name in before.keys() | after.keys()
        if before.get(name) != after.get(name)
    }
    return json.dumps([[word.decode("latin-1") for word in order.command], changes]).encode() + b"\n"


def _is_text(path: bytes) -> bool:
    try:
        with open(path, "rb") as file:
            return b"\0" not in file.read(128)
    except OSError:
        return False
