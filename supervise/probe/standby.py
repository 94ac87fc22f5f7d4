"""Imports torch ahead of a restart, then becomes the launcher: python standby.py (SCRIPT | -m MODULE) ARGUMENTS.

Until the guardian releases it, it has no output and runs none of the launcher's code.
"""

from __future__ import annotations

import os
import sys

CONNECTION = "SUPERVISE_STANDBY"


def main() -> None:
    module = sys.argv[2] if sys.argv[1] == "-m" else None
    # As if Python had started the launcher itself. This comes first, or our own folder would shadow its imports.
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if module else os.path.dirname(os.path.realpath(sys.argv[1]))
    descriptor = int(os.environ.pop(CONNECTION))
    os.set_inheritable(descriptor, False)
    try:
        __import__("torch")
        warm = True
    except Exception:
        warm = False
    command = _await_release(descriptor)
    if not warm:  # the launcher shall meet that error itself
        os.execvp(command[0], command)

    import runpy

    if module:
        sys.argv[:] = command[2:]
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    else:
        sys.argv[2:] = command[1:]
        del sys.argv[0]
        runpy.run_path(sys.argv[0], run_name="__main__")


def _await_release(descriptor: int) -> list[str]:
    """Take on the attempt's output and variables, and return its command. Without a whole order, exit."""
    import array
    import json
    import socket

    with socket.socket(fileno=descriptor) as guardian:
        data, attached, _, _ = guardian.recvmsg(1 << 16, socket.CMSG_SPACE(8))
        while more := guardian.recv(1 << 16):
            data += more
    if not data.endswith(b"\n"):
        os._exit(0)
    sys.stdout.flush()
    sys.stderr.flush()
    for stream, replacement in zip((1, 2), array.array("i", attached[0][2])):
        os.dup2(replacement, stream)
        os.close(replacement)
    command, changes = json.loads(data)
    for name, value in changes.items():
        if value is None:
            os.environ.pop(_text(name), None)
        else:
            os.environ[_text(name)] = _text(value)
    return list(map(_text, command))


def _text(sent: str) -> str:
    """Bytes travel as Latin-1."""
    return os.fsdecode(sent.encode("latin-1"))


if __name__ == "__main__":
    main()
