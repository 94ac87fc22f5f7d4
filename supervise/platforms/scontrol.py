"""Questions and requests to SLURM's controller. Each has a deadline."""

import re
import signal
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from supervise.platforms.placement import whole_number
from supervise.system.helpers import run_helper

DEADLINE = 10.0
# A requeue sends SIGTERM to every process of the job, the one that asks included.
_DEAF_TO_SIGTERM = ("/bin/sh", "-c", 'trap "" TERM; exec "$@"', "sh")


class SlurmError(Exception):
    """The controller refused, or gave no answer."""


class JobState(NamedTuple):
    """What `scontrol show job` says."""

    state: str  # RUNNING; COMPLETING once it is cancelled, requeued or out of time
    timed_out: bool = False
    preempted: bool = False
    requeueable: bool = True
    requeues: int = 0
    seconds_left: float | None = None
    nodes: int = 1
    partition: str = ""
    excluded: str = ""  # host lists, as SLURM writes them
    required: str = ""


def read_job_state(text: str, now: float) -> JobState:
    """From `scontrol show job`, with times in seconds since the epoch."""
    fields: dict[str, str] = {}
    # The job's name is the user's text and may look like a field; their other texts come after all that we read.
    for name, value in re.findall(r"(?<!\S)(\w+)=(\S*)", re.sub(r"JobName=.*", "", text, count=1)):
        fields.setdefault(name, "" if value in ("(null)", "None") else value)
    if "JobState" not in fields:
        raise SlurmError("scontrol did not show the job")
    end = whole_number(fields.get("EndTime"))
    return JobState(
        state=fields["JobState"],
        timed_out=fields["JobState"] == "TIMEOUT" or fields.get("Reason") == "TimeLimit",
        preempted=bool(fields.get("PreemptTime")),
        requeueable=fields.get("Requeue") != "0" and fields.get("BatchFlag") != "0",
        requeues=whole_number(fields.get("Restarts")) or 0,
        seconds_left=None if end is None else end - now,
        nodes=whole_number(fields.get("NumNodes", "").split("-")[0]) or 1,
        partition=fields.get("Partition", ""),
        excluded=fields.get("ExcNodeList", ""),
        required=fields.get("ReqNodeList", ""),
    )


class Controller:
    """SLURM's commands, for one job."""

    def __init__(self, job: str, environ: Mapping[str, str]) -> None:
        self._job = job
        # The user's defaults for these programs would filter or reshape their answers.
        kept = {name: text for name, text in environ.items() if not name.startswith(("SQUEUE_", "SINFO_", "SCONTROL_"))}
        self._environ = kept | {"SLURM_TIME_FORMAT": "%s"}

    def job_state(self, within: float = DEADLINE) -> JobState:
        return read_job_state(self._ask(["scontrol", "show", "job", self._job], within), time.time())

    def steps(self) -> set[int]:
        """Those that srun started and that still run."""
        listed = self._ask(["squeue", "--noheader", "--steps", f"--jobs={self._job}", "--format=%i"])
        return {int(step) for step in re.findall(r"(?m)\.([0-9]+)\s*$", listed)}

    def partition_hosts(self, partition: str) -> dict[str, str]:
        """Each node's host name, by the name that SLURM knows it by."""
        listed = self._ask(["sinfo", "--noheader", "--Node", f"--partition={partition}", "--format=%N %n"])
        return dict(re.findall(r"(?m)^(\S+) (\S+)", listed))

    def expand(self, hostlist: str) -> list[str]:
        return self._ask(["scontrol", "show", "hostnames", hostlist]).split() if hostlist else []

    def requeue(self) -> None:
        self._ask(["scontrol", "requeue", self._job])

    def exclude(self, nodes: Sequence[str]) -> None:
        """SLURM takes this only for a job that waits, so it comes after the requeue."""
        self._ask(["scontrol", "update", f"JobId={self._job}", f"ExcNodeList={','.join(nodes)}"])

    def _ask(self, command: Sequence[str], within: float = DEADLINE) -> str:
        # The shell inherits the block, which covers the moment before its trap is set.
        blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            finished = run_helper([*_DEAF_TO_SIGTERM, *command], within, env=self._environ)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)
        if finished.code is None:
            raise SlurmError(f"{command[0]} gave no answer in {within:.0f}s")
        if finished.code == 127:
            raise SlurmError(f"{command[0]} is not on PATH here")
        if finished.code:
            end = f"exited with code {finished.code}" if finished.code > 0 else f"was killed by signal {-finished.code}"
            raise SlurmError(" ".join(finished.stderr.split())[:300] or f"{command[0]} {end}")
        return finished.stdout.decode(errors="replace")
