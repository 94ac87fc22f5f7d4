"""A line as the readers get it, and the table rows with which they say what it means."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from supervise.model.evidence import Kind, LogEvent, Observation, ProcessRef
from supervise.model.verdict import Citation

NUMBER = r"(\d{1,9})"
_LONGEST_CITATION = 400


@dataclass(slots=True)
class Line:
    """One line, with its prefixes read and taken off."""

    source: str
    number: int
    whole: str  # with its prefixes
    text: str  # without them
    who: ProcessRef
    from_excepthook: bool = False  # it has torch's `[rank3]: ` prefix, which only an uncaught exception gets
    after_steps: bool = False  # the job had been training
    glued: bool = False  # to the text before it, which may have spoiled its first word

    def cite(self) -> Citation:
        return Citation(self.source, self.number, self.whole.strip()[:_LONGEST_CITATION])

    def event(self, kind: Kind, who: ProcessRef | None = None, **fields: Any) -> LogEvent:
        return LogEvent(kind, who or self.who, self.cite(), after_steps=self.after_steps, **fields)


Build = Callable[[re.Match[str], Line], Iterable[Observation]]


@dataclass(frozen=True)
class Message:
    """Something that an emitter prints. Patterns are searched for, never anchored: anything may be glued in front."""

    keyword: str  # in every such line, and free of digits; it spares the other lines the pattern
    pattern: str
    build: Build
    repeats: bool = False  # one line may hold several, if its newlines were lost
    routine: bool = False  # also found in healthy logs, so it is looked for only at their start and end

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.pattern)


def means(kind: Kind, keyword: str, pattern: str = "") -> Message:
    """A message that is an event of one kind. Its detail is the text from the match on."""

    def build(found: re.Match[str], line: Line) -> Iterable[Observation]:
        yield line.event(kind, detail=line.whole[found.start() : found.start() + 2000].strip())

    return Message(keyword, pattern or re.escape(keyword), build)


def numbers(ranges: str, most: int = 4096) -> list[int]:
    """The members of "2,4-5,7"."""
    spans = re.findall(rf"{NUMBER}(?:-{NUMBER})?", ranges)
    return list(islice((n for low, high in spans for n in range(int(low), int(high or low) + 1)), most))


def number_of(kind: Kind) -> Build:
    """For a pattern whose first group is the event's number."""
    return lambda found, line: [line.event(kind, number=int(found[1]))]
