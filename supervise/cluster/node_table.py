"""Node 0's record of every node: who holds each seat, what it last said, and what its silence means."""

from collections import Counter
from dataclasses import dataclass, field

from supervise import log
from supervise.cluster.absence import NEVER, Absence, Motion, weigh
from supervise.cluster.endings import Ended, Node
from supervise.cluster.intervals import Pace, Stopwatch
from supervise.cluster.member import POOL
from supervise.cluster.messages import Digest, Topic, digest_key
from supervise.cluster.packing import Unpacker
from supervise.cluster.signing import Seal
from supervise.model.sample import Sample

# After the store comes back every node has to notice, replace its sidecar and connect again.
RECONNECTING_FACTOR = 3
MAX_DETAILED = 8


@dataclass(slots=True)
class Seat:
    node: Node
    nonce: str = ""
    sequence: int = 0
    heard_at: float = NEVER
    listened: float = 0.0  # the roster's two stopwatches at that time
    awake: float = 0.0
    jammed: bool = False  # something unreadable came in its name
    round: int = 0
    dump_requests: int = 0
    asking: Topic | None = None
    alone: bool = False
    left: bool = False
    # Of this round only:
    sample: Sample | None = None
    records: bytes = b""  # of the sample's looks
    sampled_at: float = NEVER
    ended: Ended | None = None
    motion: Motion = field(default_factory=Motion)


class Roster:
    def __init__(self, nnodes: int, meeting: str, pace: Pace, seal: Seal, now: float) -> None:
        self.seats = [Seat(Node(number, "")) for number in range(nnodes)]
        self.others = self.seats[1:]
        self.round = 0
        self.dump_requested = False
        self._meeting, self._pace, self._seal = meeting, pace, seal
        self._awake = Stopwatch(now)
        self._listening = Stopwatch(now)
        self._back_at, self._lenient_until = NEVER, 0.0  # of the last outage
        self._retired: set[str] = set()
        self._unpacker = Unpacker()

    def note_visit(self, now: float) -> None:
        """Silence counts only while the store works."""
        outage = now - self._listening.read_at > self._pace.unheard
        self._listening.advance(now)
        self._awake.advance(now)
        if outage:
            self._back_at, self._lenient_until = now, self._listening.elapsed + RECONNECTING_FACTOR * self._pace.lost

    def next_round(self) -> None:
        self.round += 1
        for seat in self.seats:
            seat.sample, seat.sampled_at, seat.ended, seat.motion = None, NEVER, None, Motion()

    def take(self, seat: Seat, value: bytes, now: float) -> Digest | None:
        """Read what is under a seat's key. Returns the digest if its sender is to be welcomed."""
        key = digest_key(seat.node.number)
        if not (opened := self._seal.unwrap(key, value, Digest)):
            seat.jammed = True
            return None
        digest = opened[0]
        newcomer = digest.nonce != seat.nonce
        stale = (self.is_heard(seat, now) and not seat.left) if newcomer else digest.sequence <= seat.sequence
        if stale or digest.nonce in self._retired:
            self._seal.ignore("replayed", key)
            return None
        if newcomer and not self._is_open(seat, digest):
            return None
        if digest.meeting != self._meeting:
            return digest
        self._record(seat, digest, now)
        return None

    def with_records(self, seat: Seat, sample: Sample) -> Sample:
        try:
            return self._unpacker.with_records(sample, seat.records) if seat.records else sample
        except ValueError:
            log.note_error()
            self._seal.ignore("garbled", digest_key(seat.node.number))
            return sample

    def is_heard(self, seat: Seat, now: float) -> bool:
        return now - seat.heard_at <= self._pace.unheard

    def is_gone(self, seat: Seat, now: float) -> bool:
        """Not worth waiting for, whether the fault is its own or the store's."""
        self._awake.advance(now)
        return seat.left or self._awake.elapsed - seat.awake > self._pace.lost

    def absences(self, now: float) -> dict[Node, Absence]:
        """Of the nodes that are silent with their job not known to have ended."""
        silent = [seat for seat in self.others if not seat.ended and not self.is_heard(seat, now)]
        if not silent:
            return {}
        numbers = {seat.node.number for seat in silent}
        witnesses = [seat.motion for seat in self.seats if seat.node.number not in numbers]
        counted_at = max(motion.counted_at for motion in witnesses)
        # Where nothing is counted, output has to do, but a launcher's banner does not show that its peers came.
        printed_at = counted_at if counted_at > NEVER else max(motion.moved_at for motion in witnesses)
        return {seat.node: self._weigh(seat, printed_at if seat.sample else counted_at) for seat in silent}

    def standing_out(self) -> tuple[int, ...]:
        """The nodes likeliest to hold the culprit: the first to end, then those whose ranks are unlike the others'."""
        kinds = {
            seat.node.number: frozenset((rank.gone, rank.look and rank.look.waiting) for rank in seat.sample.ranks)
            for seat in self.seats
            if seat.sample
        }
        counts = Counter(kinds.values())
        ended = sorted((seat.ended.at, seat.node.number) for seat in self.seats if seat.ended)
        rare = sorted(kinds, key=lambda number: counts[kinds[number]])
        chosen = [number for _, number in ended[: MAX_DETAILED // 2]] + rare[:MAX_DETAILED]
        return tuple(dict.fromkeys(chosen))[:MAX_DETAILED]

    def _weigh(self, seat: Seat, moved_here: float) -> Absence:
        if seat.jammed and not seat.nonce:
            return Absence.OUTLIVED  # somebody is there, perhaps with another secret
        reconnecting = seat.heard_at < self._back_at and self._listening.elapsed < self._lenient_until
        long_enough = self._listening.elapsed >= seat.listened + self._pace.lost and not reconnecting
        return weigh(seat.heard_at, long_enough, moved_here, seat.motion.moved_at, self._pace)

    def _is_open(self, seat: Seat, digest: Digest) -> bool:
        """A replacement waits for the next meeting, unless the job went on with it, as under an elastic launcher."""
        if seat.sample is None:
            return True
        return digest.sample is not None and self.seats[0].motion.counted_at > seat.heard_at + self._pace.unheard

    def _record(self, seat: Seat, digest: Digest, now: float) -> None:
        current = digest.round == self.round
        if digest.nonce != seat.nonce:
            self._retired.add(seat.nonce)
            seat.node, seat.nonce = Node(seat.node.number, digest.host), digest.nonce
            seat.dump_requests, seat.ended = 0, None
        self.dump_requested |= digest.dump_requests > seat.dump_requests
        seat.sequence, seat.heard_at = digest.sequence, now
        seat.listened, seat.awake = self._listening.elapsed, self._awake.elapsed
        seat.round, seat.dump_requests, seat.asking = digest.round, digest.dump_requests, digest.asking
        seat.alone, seat.left = digest.alone, digest.left
        if digest.sample and current:
            seat.motion.see(digest.sample.sample, now - digest.sample_age)
            # A large job's samples would be held twice, the last judged and the new, just as its captures come in.
            if not (self._pace.judging and seat.sample and digest.asking and digest.asking.name == POOL):
                seat.sample, seat.records = digest.sample.sample, bytes(digest.sample.records)
                seat.sampled_at = now - digest.sample_age
        if digest.ending and current and not (seat.ended and seat.ended.ending == digest.ending):
            seat.ended = Ended(seat.node, digest.ending, now - digest.ending_age)
