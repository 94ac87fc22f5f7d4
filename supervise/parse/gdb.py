"""Backtraces from gdb."""

import re
from collections.abc import Callable

from msgspec.structs import replace

from supervise.model.evidence import Stacks
from supervise.model.stacks import Frame
from supervise.parse.dumps import ProcessDump, ThreadDump
from supervise.parse.lines import NUMBER, Line

KEYWORDS = ("(gdb)", "(LWP ")
_ATTACH = re.compile(rf"(?:Attaching to (?:program: .{{1,300}}, )?process|gdb .{{0,60}}?(?:-p|--pid|attach)) {NUMBER}")
_THREAD = re.compile(
    rf'(?:[Tt]hread {NUMBER} \(|\b{NUMBER} +)Thread 0x[0-9a-f]{{1,16}} \(LWP {NUMBER}\)(?: "(.{{0,16}}?)")?'
)
_FRAME = re.compile(r"#(\d{1,4}) +(?:0x[0-9a-f]{1,16} in (\S.{0,2000}?)(?: \(|$)|([A-Za-z_][^ ]{0,2000}) \()")
_PLACE = re.compile(r"(?:^\*?|\) +\*?)(?:from (\S{1,500}\.so[\d.]{0,20})|at (\S{1,500}):(\d{1,7}))")


class Gdb:
    """Reads gdb's backtraces, line by line."""

    def __init__(self, emit: Callable[[Stacks], None]) -> None:
        self._emit = emit
        self._process: ProcessDump | None = None
        self._next = ThreadDump()  # as the last header named it
        self._spelling: dict[Frame, str] = {}

    def read(self, line: Line) -> bool:
        text = line.text
        if ("gdb " in text or "Attaching" in text) and (found := _ATTACH.search(text)):
            if not self._process or self._process.who.pid != int(found[1]):
                self.finish()
                self._process = ProcessDump(replace(line.who, pid=int(found[1])), line.cite())
        elif "(LWP " in text and (found := _THREAD.search(text)):
            self._read_header(found, line)
        elif text.startswith("#") and (found := _FRAME.match(text)):
            process = self._process = self._process or ProcessDump(line.who, line.cite())
            if found[1] == "0" or not process.threads:
                process.begin(self._next)
                self._next = ThreadDump()
            frame = _placed(Frame(found[2] or found[3]), text)
            process.threads[-1].add(frame, line.number)
            self._spelling[frame] = line.whole.strip()[:400]
            return True
        elif self._process and self._process.threads and _PLACE.match(text):
            thread = self._process.threads[-1]
            if thread.frames and not (bare := thread.frames[-1]).file:
                thread.frames[-1] = _placed(bare, text)
                self._spelling[thread.frames[-1]] = self._spelling.get(bare, text)
            return True
        return False

    def _read_header(self, found: re.Match[str], line: Line) -> None:
        main, lwp = "1" in (found[1], found[2]), int(found[3])
        if main and self._process and self._process.who.pid not in (None, lwp):
            self.finish()
        process = self._process = self._process or ProcessDump(line.who, line.cite())
        if main:
            process.who = replace(process.who, pid=lwp)
        if not found[2] or line.text.startswith("*"):  # of the rows of `info threads`, the current one
            self._next = ThreadDump("MainThread" if main else found[4] or "", lwp)

    def finish(self) -> None:
        if self._process and self._process.threads:
            self._emit(self._process.stacks(self._spelling))
        self._process, self._spelling = None, {}


def _placed(frame: Frame, text: str) -> Frame:
    found = _PLACE.search(text)
    return Frame(frame.function, found[1] or found[2], int(found[3] or 0)) if found else frame
