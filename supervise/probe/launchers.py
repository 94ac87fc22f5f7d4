"""Tells a launcher from a training script by its command line. The watchdog uses this too."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

# The one list of launchers: each program or module, with its family. A wrapper runs one command and starts no ranks.
LAUNCHERS = {
    name: family
    for family, names in {
        "torchrun": "torchrun torch.distributed.run torch.distributed.launch",
        "accelerate": "accelerate accelerate-launch accelerate.commands.launch accelerate.commands.accelerate_cli",
        "deepspeed": "deepspeed deepspeed.launcher.runner",
        "srun": "srun",
        "other": "ds deepspeed.launcher.launch fabric ft_launcher horovodrun torchx mpirun mpiexec",
        "wrapper": "conda poetry pipenv",
    }.items()
    for name in names.split()
}
CONFIGURED_FAMILIES = ("torchrun", "accelerate", "deepspeed")  # a node's launchers, whose options we can read


def program_of(command: Sequence[str]) -> str:
    """What a command runs: for Python, the script's name or the module."""
    words = iter(command)
    program = os.path.basename(next(words, ""))
    if not program.startswith("python"):
        return program
    for word in words:
        if word in ("-X", "-W"):
            next(words, "")
        elif word == "-c":
            break
        elif not word.startswith("-"):
            return os.path.basename(word)
    return program


def is_launcher(command: Sequence[str]) -> bool:
    return program_of(command) in LAUNCHERS
