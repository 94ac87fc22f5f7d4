"""Has the next attempt's launcher import torch while this attempt is being given up."""

import os
import re
import shutil
import time
from collections.abc import Mapping, Sequence

from supervise.model.decision import Action, Decision, EndKind
from supervise.probe import standby
from supervise.runtime.parts import Parts
from supervise.system.deadline import call_within

_LEAD = 5.0
_SCRIPTS = ("torchrun", "accelerate")
_MODULES = ("torch.distributed.run", "accelerate.commands.launch")
_PYTHON = re.compile(r"(/[^\s=]*/|)python[\d.]*")


class Standby:
    def __init__(self, parts: Parts, environment: Mapping[str, str]) -> None:
        self._parts = parts
        self._environment = environment
        self._allowed = bool(parts.options.max_restarts) and not parts.options.no_probe
        self._tried = False  # in this stall
        self._kept_until = 0.0

    def expect_crash(self) -> None:
        """A rank has died. Its launcher takes a second or more to follow, while the last steps are still coming in."""
        self._kept_until = time.monotonic() + _LEAD
        self._start()

    def follow(self, decision: Decision) -> None:
        if restart_is_near(decision):
            self._start()
        elif self._tried and not (decision.stalled_for or decision.ending or time.monotonic() < self._kept_until):
            self._tried = False
            self._parts.job.dismiss_standby()

    def _start(self) -> None:
        if self._tried or not self._allowed:
            return
        self._tried = True
        platform, environment = self._parts.platform, self._environment
        try:
            command = call_within(0.5, lambda: standby_command(platform.command, environment.get("PATH")))
        except OSError:
            command = None
        self._allowed = command is not None
        if command:
            self._parts.job.stand_by(command, environment, platform.ignored_signals)


def restart_is_near(decision: Decision) -> bool:
    if decision.ending:
        return decision.action is Action.END and decision.ending.kind in (EndKind.HUNG, EndKind.CRASHED)
    return decision.stop_in is not None and decision.stop_in <= min(_LEAD, decision.stalled_for)


def standby_command(command: Sequence[str], path: str | None) -> list[str] | None:
    """None unless the command is a launcher that begins by importing torch, in a Python given no options."""
    if _PYTHON.fullmatch(command[0]) and len(command) > 2 and command[1] == "-m" and command[2] in _MODULES:
        return [command[0], standby.__file__, *command[1:]]
    if os.path.basename(command[0]) in _SCRIPTS and (script := shutil.which(command[0], path=path)):
        with open(script, "rb") as file:
            first_line = os.fsdecode(file.readline(512)).rstrip("\n")
        python = first_line.removeprefix("#!").removeprefix("/usr/bin/env ")
        if first_line.startswith("#!") and _PYTHON.fullmatch(python):
            return [python, standby.__file__, script, *command[1:]]
    return None
