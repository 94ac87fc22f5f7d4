"""What srun and slurmstepd print."""

import re
from collections.abc import Iterator

from supervise.model.evidence import Kind, Observation, ProcessRef
from supervise.parse.launchers import shell_code
from supervise.parse.lines import Line, Message, means, numbers
from supervise.parse.resources import signal_number

_MAX_TASKS_ON_A_NODE = 64
_ENDINGS = (
    "Terminated|Killed|Out Of Memory|Segmentation fault|Aborted|Bus error|Illegal instruction"
    r"|Floating point exception|Exited with exit code \d{1,3}"
)


def _cancelled(found: re.Match[str], line: Line) -> Iterator[Observation]:
    reason = (found[1] or "").lower().strip()
    if "node failure" in reason:  # the host in this line only printed it
        yield line.event(Kind.NODE_FAILURE, ProcessRef())
    else:
        known = re.match("time limit|preemption|job requeue", reason)
        yield line.event(Kind.STOPPED, ProcessRef(), detail=f"due to {known[0]}" if known else "SLURM cancelled it")


def _node_failure(found: re.Match[str], line: Line) -> Iterator[Observation]:
    yield line.event(Kind.NODE_FAILURE, ProcessRef(), detail=found[1].rstrip("."))


def _tasks(found: re.Match[str], line: Line) -> Iterator[Observation]:
    host, tasks, ending = found[1], numbers(found[2], _MAX_TASKS_ON_A_NODE), found[3]
    code = shell_code(int(ending.rpartition(" ")[2])) if ending.startswith("Exited") else -signal_number(ending)
    for task in tasks:
        who = ProcessRef(task=task, host=host)
        if ending == "Out Of Memory":
            yield line.event(Kind.HOST_OOM, who, detail=found[0])
        else:
            yield line.event(Kind.EXIT, who, number=code, detail="srun")


def _oom(found: re.Match[str], line: Line) -> Iterator[Observation]:
    # The line's label is only the node's first task.
    yield line.event(Kind.HOST_OOM, ProcessRef(), detail=line.whole[found.start() :])


MESSAGES = (
    Message(" CANCELLED AT ", r"CANCELLED AT \S{1,40}(?: DUE (?:TO|to) ([^*]{1,80}))?", _cancelled),
    Message("Node failure on", r"Node failure on ([\w.,\[\]-]{1,200})", _node_failure),
    Message("UNCORRECTABLE MEMORY ERROR", r"ON ([\w.-]{1,80}) UNCORRECTABLE MEMORY ERROR", _node_failure),
    Message("srun: error", rf"([\w.-]{{1,80}}): tasks? ([\d,-]{{1,2000}}): ({_ENDINGS})", _tasks, repeats=True),
    means(Kind.CLOSED, "STEPD TERMINATED"),
    Message("kill event", r"Detected \d+ oom[-_]kill event", _oom),
    Message("xceeded job memory limit", "[Ee]xceeded job memory limit", _oom),
)
