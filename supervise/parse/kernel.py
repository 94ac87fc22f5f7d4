"""The kernel's log: the GPU driver's Xids, and the OOM killer."""

import re
from collections.abc import Iterator

from supervise.model.evidence import Kind, Observation, ProcessRef
from supervise.model.xids import describe_xid, is_hardware_xid
from supervise.parse.lines import NUMBER, Line, Message


def _machine(line: Line, pid: str | None = None) -> ProcessRef:
    host = re.search(r"([\w.-]{1,80}) kernel: ", line.whole[:200])
    return ProcessRef(pid=int(pid) if pid else None, host=host[1] if host else line.who.host)


def _xid(found: re.Match[str], line: Line) -> Iterator[Observation]:
    code = int(found[2])
    if code == 45 and (earlier := re.search(rf"caused by previous Xid {NUMBER}", line.whole[found.end() :][:200])):
        code = int(earlier[1])
    kind = Kind.GPU_FAULT if is_hardware_xid(code) else Kind.GPU_WARNING
    yield line.event(kind, _machine(line, found[3]), number=code, detail=f"{describe_xid(code)} on {found[1]}")


def _off_the_bus(_: re.Match[str], line: Line) -> Iterator[Observation]:
    if "Xid" not in line.whole:
        yield line.event(Kind.GPU_FAULT, _machine(line), detail="the GPU has fallen off the bus")


def _killed(found: re.Match[str], line: Line) -> Iterator[Observation]:
    yield line.event(Kind.HOST_OOM, _machine(line, found[1]), detail=found[0])


MESSAGES = (
    Message("NVRM: Xid", rf"Xid \(([\w:.]{{1,40}})\): {NUMBER},(?: pid='?{NUMBER})?", _xid, repeats=True),
    Message("fallen off the bus", "fallen off the bus", _off_the_bus),
    Message(
        "ut of memory: Kill", rf"[Oo]ut of memory: Kill(?:ed)? process {NUMBER}(?: \(.{{1,16}}?\))?", _killed, True
    ),
)
