"""How the guardian starts the job."""

import errno
import signal
import subprocess
from collections.abc import Collection, Sequence

from supervise import log
from supervise.system import linux
from supervise.system.wire import Launch


def spawn(order: Launch, stdout: int, stderr: int, signal_mask: Collection[int]) -> int:
    def prepare_child() -> None:
        # The last resort, should both of our processes be killed at once.
        linux.signal_me_when_parent_dies(signal.SIGTERM)
        for number in order.ignored_signals:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)

    def start(command: Sequence[bytes]) -> int:
        child = subprocess.Popen(
            command,
            env=order.environment,
            stdout=stdout,
            stderr=stderr,
            close_fds=False,  # MPI and the shell's <(...) hand the job further descriptors
            start_new_session=order.own_session,
            preexec_fn=prepare_child,
        )
        child.returncode = 0  # the guardian is the one reaper; Popen must never wait
        return child.pid

    try:
        return start(order.command)
    except OSError as error:
        if error.errno != errno.ENOEXEC or not _is_text(order.command[0]):
            raise
    return start([b"/bin/sh", *order.command])  # a script with no #! line, as a shell runs it


def _is_text(path: bytes) -> bool:
    try:
        with open(path, "rb") as file:
            return b"\0" not in file.read(128)
    except OSError:
        log.note_error()
        return False
