"""Ending an attempt: let saves and profilers finish, stop every process, and see the GPUs come free."""

import time
from collections.abc import Sequence

from supervise.model.capture import Capture
from supervise.model.decision import Ending, EndKind
from supervise.model.durations import format_duration
from supervise.observe.job import Observer
from supervise.runtime.parts import Parts
from supervise.runtime.profiles import Profiles
from supervise.runtime.wind_down import WindDown
from supervise.system.procfs import holds_gpu
from supervise.system.stopping import RELEASE_PATIENCE, SAVE_PATIENCE, Stopped, spare_unless, stop_tree


class Stop:
    def __init__(
        self, parts: Parts, observer: Observer, ending: Ending, profiles: Profiles, wind_down: WindDown
    ) -> None:
        self._parts = parts
        self._observer = observer
        self._ending = ending
        self._profiles = profiles
        self._wind_down = wind_down
        self._save_deadline: float | None = None
        self._saving = False
        self._saving_checked = 0.0
        self._spared = 0
        parts.job.announce_stop(ending.exit_code)

    def carry_out(self, captures: Sequence[Capture]) -> list[str]:
        """Returns what the job still holds afterwards."""
        from supervise.checkpoints.build_locks import BuildLocks  # not needed for the launch

        parts, kind = self._parts, self._ending.kind
        self._observer.refresh()
        locks = BuildLocks(self._observer.roster.processes, captures)
        if kind is EndKind.REFUSED:  # no SIGTERM: its handler might save over the checkpoint
            stopped = stop_tree(self._observer.roster.tree, 0, parts.job.wait, hurry=lambda: True)
        else:
            stopped = self._stop_gently()
        parts.job.flush()
        held = [f"process {process.pid} ({process.name}, state {process.state})" for process in stopped.survivors]
        for path in () if held else locks.clear():
            parts.say(f"removed {path}: the stop cut an extension's build short, and its lock would hang the next.")
        held = held or self._wait_for_gpus()
        self._tell(stopped, held)
        return held

    def _stop_gently(self) -> Stopped:
        job, roster, finished = self._parts.job, self._observer.roster, self._ending.kind is EndKind.FINISHED
        while not job.stop_signal and not finished and self._save_goes_on():
            job.wait(0.5)
        self._profiles.end(roster.processes, finished, self._wind_down.time_left, self._out_of_time)
        if finished:
            on_gpus = self._parts.gpus.pids
            self._spared = spare_unless(roster.tree, lambda pid: pid in on_gpus or holds_gpu(pid))
        return stop_tree(roster.tree, self._parts.options.grace, job.wait, self._save_goes_on, self._out_of_time)

    def _out_of_time(self) -> bool:
        # The platform's SIGKILL would tear a save no later than ours, so a save keeps its chance.
        return self._parts.job.hurried or (self._wind_down.time_left <= 0 and not self._save_goes_on())

    def _save_goes_on(self) -> bool:
        now = time.monotonic()
        if self._parts.options.checkpoint_dir and now - self._saving_checked >= 0.5:
            self._observer.refresh()
            self._saving, self._saving_checked = self._parts.resumer.saving(self._observer.roster.processes), now
        if self._saving and self._save_deadline is None:
            self._save_deadline = now + SAVE_PATIENCE
            self._parts.say(f"a checkpoint is being written; waiting up to {format_duration(SAVE_PATIENCE)} for it.")
        return self._saving and now < (self._save_deadline or 0)

    def _wait_for_gpus(self) -> list[str]:
        """Not after a success, nor when told to stop: no restart follows, and the exit code is settled."""
        if self._ending.kind in (EndKind.FINISHED, EndKind.SIGNALLED):
            return []
        parts, deadline = self._parts, time.monotonic() + RELEASE_PATIENCE
        while (held := parts.gpus.unreleased()) != [] and time.monotonic() < deadline and not parts.job.stop_signal:
            parts.job.wait(0.1)
        return held or []

    def _tell(self, stopped: Stopped, held: Sequence[str]) -> None:
        parts = self._parts
        parts.directory.event("cleared", processes=stopped.total, still_held=held)
        if held:
            parts.say(f"still held after {format_duration(RELEASE_PATIENCE)}: {'; '.join(held)}.")
        elif stopped.total and self._ending.kind is EndKind.FINISHED:
            parts.say(f"the job left {_processes(stopped.total)} on a GPU: stopped.")
        elif stopped.total:
            parts.say(f"stopped {_processes(stopped.total)}; none is left.")
        if self._spared:
            parts.say(f"the job left {_processes(self._spared)} without a GPU: left running.")


def _processes(count: int) -> str:
    return f"{count} process{'es' * (count > 1)}"
