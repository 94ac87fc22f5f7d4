"""Which checkpoint to go on from, and which to set aside first. No I/O."""

import os
from collections.abc import Sequence

from supervise.checkpoints import names
from supervise.checkpoints.contents import State
from supervise.checkpoints.formats.torch_save import OPTIMIZER
from supervise.checkpoints.judging import Fullness, Judged
from supervise.checkpoints.survey import Listing
from supervise.model.record import Record
from supervise.model.run import Checkpoint

MOVABLE = (State.TORN, State.DOUBTFUL)


class Choice(Record, frozen=True):
    """Paths count from the checkpoint directory, which nodes may mount in different places."""

    chosen: Checkpoint | None = None
    saved_at: float = 0.0
    passed_over: tuple[Checkpoint, ...] = ()
    to_set_aside: tuple[str, ...] = ()
    last_step: int | None = None  # at which the training is to end, if the checkpoint tells
    ignored: tuple[str, ...] = ()  # tensor files that were not taken for checkpoints, when nothing was
    not_ours: tuple[str, ...] = ()  # the newest of each other job's, when this one has none
    awaits_framework: bool = False  # one of those is this job's if Trainer or Lightning saves there
    refusal: tuple[str, str] | None = None  # the problem and its remedy


def choose(judged: Sequence[Judged]) -> Choice:
    """`judged` is newest first."""
    related = [one for one in judged if one.state is not State.UNRELATED]
    complete = [one for one in related if one.state is State.COMPLETE]
    if not complete:
        return _without_any(related, tuple(one.path for one in judged[:3] if not related))
    fullest = max(one.fullness for one in complete)
    chosen = _newest([one for one in complete if one.fullness == fullest])
    fuller = [one for one in related if _is_fuller(one, chosen)]
    if fuller:
        problem = f"{chosen.path} holds no training state, and {fuller[0].path} is not complete ({fuller[0].reason})."
        return Choice(refusal=(f"{problem} Nothing was moved.", "Move away whichever the job is not to go on from."))
    newer = [one for one in related if one.state is not State.COMPLETE and _is_newer(one, chosen, related)]
    for one in newer:
        if one.state is State.UNREADABLE:
            problem = f"{one.path} is newer than {chosen.path}, but {one.reason}."
            return Choice(refusal=(problem, "Make it readable or move it away, so that it is not overwritten."))
    moved = tuple(one.path for one in newer if one.state in MOVABLE and _may_move(one, chosen))
    passed_over = tuple(one.record("") for one in newer)
    return Choice(chosen.record(""), chosen.contents.modified, passed_over, moved, chosen.contents.last_step)


def _newest(complete: Sequence[Judged]) -> Judged:
    """A file to start from, such as `gpt2.pt`, is at a later step than the job's saves, but was there before them."""
    first, last_saved = complete[0], max(complete, key=lambda one: one.contents.modified)
    words = [names.own_words(os.path.basename(one.path)) for one in (first, last_saved)]
    if not words[0] or words[0] == words[1] or first.contents.step == last_saved.contents.step:
        return first
    return next(one for one in complete if names.own_words(os.path.basename(one.path)) == words[1])


def _is_fuller(one: Judged, chosen: Judged) -> bool:
    if chosen.fullness <= Fullness.WEIGHTS:
        return one.fullness > max(chosen.fullness, Fullness.COUNTED) and bool(one.contents.sizes)
    return one.fullness > chosen.fullness and OPTIMIZER in one.contents.traits


def _may_move(torn: Judged, chosen: Judged) -> bool:
    """Not what lies outside the directory, nor what its name shows to be another job's."""
    words, ours = (names.own_words(os.path.basename(one.path)) for one in (torn, chosen))
    return torn.path != "." and not os.path.isabs(torn.path) and words in ((), ours)


def _is_newer(one: Judged, chosen: Judged, order: Sequence[Judged]) -> bool:
    if order.index(one) < order.index(chosen):
        return True
    # A framework's own scan goes by name.
    same_series = names.series_of(one.path) == names.series_of(chosen.path)
    return same_series and names.numbers_of(one.path).order > names.numbers_of(chosen.path).order


def _without_any(saves: Sequence[Judged], ignored: tuple[str, ...]) -> Choice:
    """Only a first save that got no further than its folder is given up for a start from scratch."""
    if not saves:
        return Choice(ignored=ignored)
    first = saves[0]
    if len(saves) == 1 and first.state is State.TORN and not first.contents.sizes and _may_move(first, first):
        return Choice(passed_over=(first.record(""),), to_set_aside=(first.path,))
    reasons = "; ".join(f"{one.path}: {one.reason}" for one in saves[:3])
    counted = "its only checkpoint is not" if len(saves) == 1 else f"none of its {len(saves)} checkpoints is"
    remedy = (
        "Save the optimizer too, or leave out --checkpoint-dir."
        if all(one.state is State.WEIGHTS_ONLY for one in saves)
        else "See `supervise checkpoints`; to start afresh, move them away or name another directory."
    )
    return Choice(refusal=(f"{counted} complete ({reasons}). Nothing was moved.", remedy))


def needs_everything(listings: Sequence[Listing], choice: Choice) -> bool:
    """Whether a save that was left unread could change the choice."""
    edges = {path for listing in listings for path in listing.unread}
    if not edges:
        return False
    if choice.chosen is None:
        return not choice.ignored and not choice.not_ours
    # The oldest that was read had none before it to be held against.
    return bool(edges & {choice.chosen.path, *(checkpoint.path for checkpoint in choice.passed_over)})
