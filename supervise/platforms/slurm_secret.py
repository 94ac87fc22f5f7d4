"""A secret for tasks that the user's own script started without one."""

import hmac
import os
import secrets
import tempfile
from collections.abc import Mapping
from pathlib import Path

from supervise import log


def secret_from_home(environ: Mapping[str, str], run_id: str) -> str:
    """Derived from a private file in the home directory, which a cluster's nodes share. Raises OSError."""
    home = environ.get("HOME") or os.path.expanduser("~")
    path = Path(environ.get("XDG_CONFIG_HOME") or Path(home, ".config"), "supervise", "secret")
    if not path.exists():
        _create_once(path)
    with open(path, "rb") as file:
        status, key = os.fstat(file.fileno()), file.read(4096).strip()
    if status.st_mode & 0o077 or not key:
        raise OSError(f"{path} is empty, or open to other users; delete it")
    return hmac.new(key, run_id.encode(), "sha256").hexdigest()


def _create_once(path: Path) -> None:
    """All tasks race here. A link is atomic on NFS too, so one whole file wins."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        draft.write(secrets.token_hex(32) + "\n")
        draft.flush()
        os.fsync(draft.fileno())
        with log.suppress(FileExistsError):
            os.link(draft.name, path)
