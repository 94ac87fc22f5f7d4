"""Which failure came first, and which only followed from it."""

from collections.abc import Sequence
from dataclasses import dataclass

from supervise.diagnose.facts import Facts, comes_after, later_by_the_clock, once, ranks_of
from supervise.diagnose.wording import name, shorten
from supervise.model.evidence import Clue, Kind, Speaker
from supervise.stacks.frames import own_frame, place
from supervise.stacks.table import Doing

SIGTERM, SIGKILL, SIGABRT = 15, 9, 6
_FATAL_SIGNALS = (4, 5, 7, 8, 11)  # SIGILL, SIGTRAP, SIGBUS, SIGFPE and SIGSEGV, as Linux numbers them
# Lower goes first whatever the order in the log: a broken GPU explains any error near it, a broken link almost none.
_PRECEDENCE = {
    Kind.GPU_FAULT: 0,
    Kind.HOST_OOM: 1,
    Kind.GPU_OOM: 2,
    Kind.LOADER_MEMORY: 2,
    Kind.LOADER_TIMEOUT: 2,
    Kind.DISK_FULL: 2,
    Kind.MISMATCH: 2,
    Kind.CUDA_ERROR: 2,
    Kind.EXCEPTION: 2,
    Kind.FATAL_SIGNAL: 2,
    Kind.EXIT: 2,
    Kind.WATCHDOG_STUCK: 2,
    Kind.TRANSPORT: 3,
}
_VAGUE = (Kind.EXCEPTION, Kind.EXIT, Kind.FATAL_SIGNAL)
_VICTIMS = (Kind.TIMEOUT, Kind.PEER_LOST, Kind.RENDEZVOUS, Kind.NAMES_ABSENT, Kind.NCCL_ERROR)
_MACHINE = (Kind.GPU_FAULT, Kind.HOST_OOM)
_MOST_COMPARED = 64  # keeps the work linear when thousands of ranks time out
_MOST_LATE_STEPS = 10  # more lines of training than a last flush explains: the job outlived that error


@dataclass(frozen=True)
class FirstError:
    """The failure from which the others followed, and whose it is."""

    clue: Clue
    alike: Sequence[Clue]  # the same failure, wherever it was printed
    culprits: Sequence[Speaker]  # empty if every rank failed alike, or if the text does not tell whose it is

    @property
    def text(self) -> str:
        return shorten(self.clue.detail or self.clue.cite.text, 300)

    @property
    def who(self) -> str:
        speakers = self.culprits or list({clue.who.rank: clue.who for clue in self.alike}.values())
        anonymous = not self.culprits and len(self.alike) > 1 and not ranks_of(self.alike)
        return "several processes" if anonymous else name(speakers)

    @property
    def where(self) -> str | None:
        return next(filter(None, (place(own_frame(clue.frames)) for clue in self.alike)), None)


@once
def first_error(facts: Facts) -> FirstError | None:
    failures = [clue for clue in _failures(facts) if not _is_consequence(facts, clue)]
    if not failures:
        return None
    failed = ranks_of(facts.failed_exits)
    sources = {clue.cite.source: index for index, clue in reversed(list(enumerate(facts.evidence.clues)))}
    first = min(
        failures,
        key=lambda clue: (
            clue.kind is Kind.FATAL_SIGNAL and clue.number == SIGABRT,  # how C++ ends after any other error
            _PRECEDENCE[clue.kind],
            clue.kind is Kind.GPU_FAULT and "peer GPU" in clue.detail,  # its neighbours see a broken GPU this way
            bool(failed) and clue.who.rank is not None and clue.who.rank not in failed and not clue.uncaught,
            clue.kind is Kind.EXIT,
            sources[clue.cite.source],
            clue.order,
        ),
    )
    if first.kind in _VAGUE:  # the same process may have said why
        own = (clue for clue in failures if clue.who.rank == first.who.rank and clue.kind not in _VAGUE)
        first = next((clue for clue in own if clue.kind is not Kind.WATCHDOG_STUCK), first)
    alike = [first, *(clue for clue in failures if clue is not first and _signature(clue) == _signature(first))]
    return FirstError(first, alike, _culprits(facts, alike))


def second_problems(facts: Facts) -> list[Clue]:
    """Exceptions of the user's code that did not cause the hang, but will show once it is mended."""
    stops = facts.clues(Kind.STOPPED)
    exceptions = {clue.detail: clue for clue in reversed(facts.clues(Kind.EXCEPTION)) if clue.frames}
    return [clue for clue in exceptions.values() if not any(comes_after(clue, stop) for stop in stops[:1])]


def _signature(clue: Clue) -> object:
    if clue.kind is Kind.EXCEPTION:
        return clue.detail.partition(":")[0]
    if clue.kind is Kind.GPU_FAULT:
        return (clue.kind, "peer GPU" in clue.detail)
    return (clue.kind, clue.number if clue.kind is Kind.EXIT else None)


def _failures(facts: Facts) -> list[Clue]:
    deadly = (SIGKILL, *_FATAL_SIGNALS)
    failures = facts.clues(*(kind for kind in _PRECEDENCE if kind is not Kind.EXIT))
    failures += [clue for clue in facts.failed_exits if -(clue.number or 0) in deadly]
    codes = [clue.number or 0 for clue in facts.failed_exits]
    if not failures and any(code > 0 for code in codes) and not facts.clues(Kind.TIMEOUT, Kind.STOPPED):
        # Buffered output, and other ranks' last steps, can land after the error that ended the job.
        victims = ranks_of(facts.clues(*_VICTIMS))
        earlier = facts.clues(*(kind for kind in _PRECEDENCE if kind is not Kind.EXIT), survived=True)
        fewest = min((clue.steps_after for clue in earlier), default=0)
        if fewest <= _MOST_LATE_STEPS or not facts.clues(*_VICTIMS):
            return [clue for clue in earlier if clue.steps_after == fewest and clue.who.rank not in victims]
    if codes and all(code < 0 for code in codes):  # no process died of an exception
        failures = [clue for clue in failures if clue.kind is not Kind.EXCEPTION or clue.uncaught]
    return failures


def _is_consequence(facts: Facts, clue: Clue) -> bool:
    rank = clue.who.rank
    stop = _first_stop(facts)
    if stop and comes_after(clue, stop) and not (clue.kind in _MACHINE and not stop.detail.startswith("due to")):
        return True
    if clue.kind in _MACHINE and not (facts.still_running and clue.kind is Kind.HOST_OOM):
        return False
    member = facts.member_by_rank.get(rank) if rank is not None else None
    lives = facts.still_running and member and member.activity.doing not in (Doing.GONE, Doing.EXITING)
    if lives and not clue.uncaught and clue.kind not in (Kind.TRANSPORT, Kind.WATCHDOG_STUCK):
        return True  # it was caught
    timed_out = _first_timeouts(facts)
    if clue.kind is Kind.EXCEPTION and rank in timed_out and not timed_out[rank].frames:
        return True  # it ran ahead of a collective that was already stuck
    if clue.kind is Kind.FATAL_SIGNAL and clue.number == SIGABRT:
        return _is_victims_abort(facts, clue)
    if clue.kind is Kind.WATCHDOG_STUCK and _follows_a_timeout(facts, clue):
        return True
    if not facts.timeouts or not comes_after(clue, facts.timeouts[0]):
        return clue.kind is Kind.WATCHDOG_STUCK and rank in timed_out and comes_after(clue, timed_out[rank])
    return rank is None or rank in timed_out or clue.kind in (Kind.TRANSPORT, Kind.WATCHDOG_STUCK)


def _is_victims_abort(facts: Facts, clue: Clue) -> bool:
    """torch aborts a process that timed out or lost a peer, and the lines of an abort seldom carry a rank."""
    victims, rank = _victims(facts), clue.who.rank
    aborted = _aborted(facts)
    if rank is None and not facts.timeouts and None not in victims and aborted and not aborted & victims:
        return False  # the launcher saw only other ranks abort
    return bool(victims) and (rank is None or rank in victims or None in victims)


def _follows_a_timeout(facts: Facts, clue: Clue) -> bool:
    """Ranks' logs are often pasted one after another, so the clock tells more than the order."""
    return any(later_by_the_clock(clue, sign) for sign in _signs_of_a_timeout(facts))


@once
def _signs_of_a_timeout(facts: Facts) -> list[Clue]:
    return facts.clues(Kind.TIMEOUT, Kind.DUMP_SIGNAL, Kind.ABSURD_SIZE)[:_MOST_COMPARED]


@once
def _aborted(facts: Facts) -> set[int]:
    return ranks_of(clue for clue in facts.failed_exits if clue.number == -SIGABRT)


@once
def _first_timeouts(facts: Facts) -> dict[int | None, Clue]:
    return {clue.who.rank: clue for clue in reversed(facts.timeouts) if clue.who.rank is not None}


@once
def _victims(facts: Facts) -> set[int | None]:
    return {clue.who.rank for clue in facts.clues(*_VICTIMS, Kind.DUMP_SIGNAL)}


@once
def _first_stop(facts: Facts) -> Clue | None:
    return next(iter(facts.clues(Kind.STOPPED)), None)


def _culprits(facts: Facts, alike: list[Clue]) -> list[Speaker]:
    speakers = {clue.who.rank: clue.who for clue in alike if clue.who.rank is not None}
    if not speakers:
        return _by_exit_code(facts, alike)
    victims = ranks_of(facts.clues(*_VICTIMS)) - set(speakers)
    world = facts.world or len(facts.launched_ranks | facts.seen_ranks)
    # Ranks that would have failed alike are often ended by the launcher first.
    singled_out = len(speakers) == 1 or victims or 2 * len(speakers) < world
    if alike[0].kind is Kind.WATCHDOG_STUCK and len(speakers) > 1:  # a waiter's watchdog can get stuck too
        singled_out = len(speakers) < len(victims)
    return list(speakers.values()) if singled_out else []


def _by_exit_code(facts: Facts, alike: list[Clue]) -> list[Speaker]:
    """An error with no rank on it belongs to the one process that ended that way, if only one did."""
    first = alike[0]
    if first.kind is Kind.EXIT:
        return [clue.who for clue in alike]
    if first.detail.startswith("error: "):  # of the command line, which all ranks share
        return []
    own = {clue.who for clue in alike}
    if first.kind in _MACHINE and not first.frames:
        exits = [clue for clue in facts.failed_exits if first.kind is Kind.HOST_OOM and clue.number == -SIGKILL]
    elif first.kind is Kind.FATAL_SIGNAL:
        exits = [clue for clue in facts.failed_exits if clue.number == -(first.number or 0)]
    else:
        victims = facts.clues(*_VICTIMS)
        if any(victim.who.rank is None for victim in victims) or len([clue for clue in alike if clue.frames]) > 1:
            return list(own) if len(own) == 1 and first.who.pid else []
        innocent = ranks_of(victims)
        exits = [clue for clue in facts.failed_exits if clue.who.rank not in innocent and clue.number != -SIGTERM]
    exits = [clue for clue in exits if clue.who != Speaker()]
    if len(exits) == 1:
        return [exits[0].who]
    return list(own) if len(own) == 1 or first.kind in _MACHINE else []
