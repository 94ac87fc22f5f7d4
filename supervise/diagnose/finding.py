"""What a rule concludes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from supervise.model.evidence import ProcessRef
from supervise.model.verdict import Cause, Citation, Confidence


@dataclass(frozen=True)
class Finding:
    """One rule's conclusion, from which the verdict is built."""

    cause: Cause
    summary: str
    cites: Sequence[Citation]
    steps: Sequence[str] = ()
    culprits: Sequence[ProcessRef] = ()
    confidence: Confidence = "high"
    where: str | None = None
    first_error: str | None = None
    gpus: Sequence[str] = ()
    missing: Sequence[str] = ()
    restart_helps: bool = True


# For a failure whose cause the evidence does not show.
unknown = partial(Finding, Cause.UNKNOWN, confidence="low")
