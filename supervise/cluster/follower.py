"""Any node but 0: reports, follows orders, and looks after itself when node 0 cannot be heard."""

from collections import deque
from collections.abc import Mapping

from msgspec.structs import replace

from supervise.cluster.absence import NEVER, Absence, Motion, weigh
from supervise.cluster.endings import AT_ONCE, Node, nodes_lost
from supervise.cluster.intervals import Stopwatch
from supervise.cluster.member import MAX_NODES_JOURNALLED_WHOLE, POOL, Member, Setting, Wait, end_with
from supervise.cluster.merging import BUSY, hold_peaks
from supervise.cluster.messages import (
    BOARD_KEY,
    Board,
    Digest,
    Label,
    Welcome,
    answer_key,
    digest_key,
    parcel_key,
    welcome_key,
)
from supervise.cluster.packing import Packer
from supervise.model.decision import Action, Decision, EndKind
from supervise.model.sample import Sample

# Node 0 answers for the store as well, which takes it a while to replace.
STALL_PATIENCE_FACTOR = 2
# Node 0 may take this long over a capture, a stop or an answer without judging.
LEADER_BUSY_FOR = 300.0
NOT_LET_IN = "it has not let this node in (SUPERVISE_SECRET or --nnodes differs, or this --node-rank is still taken)"


class Follower(Member):
    def __init__(self, setting: Setting, now: float) -> None:
        super().__init__(setting, now)
        self.answer: bytes | None = None
        self._packer = Packer()
        self._leader = Node(0, "")
        self._board = Board("", 0)
        self._former_meetings: set[str] = set()
        self._heard_at = NEVER
        self._awake = Stopwatch(now)
        self._awake_when_heard = 0.0
        self._began = now
        self._samples: deque[tuple[float, Sample]] = deque()
        self._motion = Motion()
        self._dump_requests = 0
        self._parcel = b""
        self._parcel_sent_at = NEVER
        self._alone = False  # the last decision was not node 0's
        self._complained = False
        self._farewell_written = self._farewell_stored = False

    def writes(self, now: float) -> dict[str, bytes]:
        # Just after a tick if possible, so that what node 0 judges is fresh.
        fresh = bool(self._samples) and self._samples[-1][0] > self._sent_at
        if not self._news and now - self._sent_at < self.pace.beat * (0.75 if fresh else 1.25):
            return {}
        self._sequence += 1
        writes = {}
        if self.asking and self._board.meeting and now - self._parcel_sent_at >= self.pace.unheard:
            key = parcel_key(self.node.number)
            label = Label(self._board.meeting, self.nonce, self.asking, self._sequence)
            writes[key], self._parcel_sent_at = self.seal.wrap(key, label, self._parcel), now
        self._sent_at, self._news, self._farewell_written = now, False, self.left
        key = digest_key(self.node.number)
        return writes | {key: self.seal.wrap(key, self._digest(now))}

    def reads(self) -> list[str]:
        keys = [] if self._in_contact(self._awake.read_at) else [welcome_key(self.node.number)]
        if self._board.meeting:
            keys.append(BOARD_KEY)
        if self.asking in self._board.answered and self.asking and self.answer is None:
            keys.append(answer_key(self.asking.name))
        return keys

    def receive(self, values: Mapping[str, bytes], now: float) -> None:
        self._awake.advance(now)
        self._farewell_stored = self._farewell_written and bool(self._board.meeting)
        for key, value in values.items():
            if not self.seal.is_new(key, value):
                continue
            if key == BOARD_KEY:
                self._take_board(value, now)
            elif key == welcome_key(self.node.number):
                self._take_welcome(key, value, now)
            else:
                self._take_answer(key, value)

    @property
    def hurried(self) -> bool:
        return super().hurried or (not self._board.sequence and not self.trouble)

    def ask(self, name: str, body: bytes, within: float, now: float) -> None:
        super().ask(name, body, within, now)
        self.answer, self._parcel, self._parcel_sent_at = None, body, NEVER

    def wait(self, now: float) -> Wait:
        assert self.asking
        self._awake.advance(now)
        if self.answer is not None:
            return Wait.READY
        if self.cut_off or self.signalled or (self.asking.name == POOL and self._alone) or self._passed_over():
            return Wait.HOPELESS
        waited = now - self._asked_at
        if self._in_contact(now):  # node 0 may have come to this question later than we did
            return Wait.PENDING if waited < 2 * self._within + LEADER_BUSY_FOR else Wait.HOPELESS
        self._complain()
        starting = not self.outcome and self.asking.name != POOL
        patient = waited < self._within if starting else not self._is_silent_for(self.pace.lost)
        return Wait.PENDING if patient else Wait.HOPELESS

    def close_question(self, now: float) -> None:
        super().close_question(now)
        self.answer, self._parcel = None, b""

    def may_go(self, now: float) -> bool:
        self._awake.advance(now)
        return self.cut_off or bool(self.trouble) or self._farewell_stored or self._is_silent_for(self.pace.lost)

    def _confer(self, sample: Sample, now: float) -> tuple[Sample, Decision]:
        self._awake.advance(now)
        self._remember(sample, now)
        self._complain()
        for order in self._board.orders:
            if order.serial > self._serial and order.round == self.round:
                if self._must_end_now() and order.decision.action is not Action.END:
                    continue
                self._serial, self._alone = order.serial, False
                self.detailed = self.node.number in order.detailed
                return sample, order.decision
        decision = self._decide_alone(sample, now)
        if decision.action is not Action.WATCH:
            self._alone = self._news = True
        return sample, decision

    def _decide_alone(self, sample: Sample, now: float) -> Decision:
        status = self._board.status if self._board.round == self.round else Board("", 0).status
        if self.ended and self._must_end_now():
            return end_with(self.ended.ending, status)
        if self.cut_off or self._is_silent_for(self.pace.lost):
            return self._decide_cut_off(sample, now)
        if self.ended and self._board.idle > LEADER_BUSY_FOR:
            return end_with(self.ended.ending, status)
        # The judge follows along, unable to stop anything, so that it knows this job when node 0 is lost.
        self._judge(replace(sample, blind=True, ending=None, dump_requested=False), ())
        return status

    def _decide_cut_off(self, sample: Sample, now: float) -> Decision:
        moved_there = self._heard_at - self._board.status.stalled_for if self._board.running else NEVER
        met = bool(self._board.meeting)
        moved_here = self._motion.moved_at if met else self._motion.counted_at
        absence = weigh(self._heard_at, not self.cut_off, moved_here, moved_there, self.pace)
        if self.ended:
            ending = self.ended.ending
            waited = met or (self.ended.at - self._began > self.pace.lost and bool(self.trouble))
            if ending.kind is EndKind.CRASHED and absence.explains_a_crash and waited:
                self.lost = (self._leader,)
                ending = nodes_lost(self.lost, f"then {ending.reason or 'the job failed'}")
            return self._judge(replace(sample, ending=ending), ())
        # Only ranks that wait for their peers, in a job that stopped when node 0 fell silent, show that it is lost.
        waiting = any(rank.look and rank.look.waiting for rank in sample.ranks)
        if not (met and waiting and absence.explains_a_stall):
            return self._judge(replace(sample, blind=True), ())
        if not self._is_silent_for(STALL_PATIENCE_FACTOR * self.pace.lost):
            return self._judge(replace(sample, blind=True), ())
        return self._judge(replace(sample, others=BUSY) if absence is Absence.IN_A_LULL else sample, (self._leader,))

    def _must_end_now(self) -> bool:
        return bool(self.ended and self.ended.ending.kind in AT_ONCE)

    def _remember(self, sample: Sample, now: float) -> None:
        self._news |= sample.dump_requested or not self._samples
        self._dump_requests += sample.dump_requested and self._in_contact(now)
        self._motion.see(sample, now)
        self._samples.append((now, replace(sample, ending=None, dump_requested=False)))
        while now - self._samples[0][0] > 1.5 * self.pace.beat:
            self._samples.popleft()

    def _digest(self, now: float) -> Digest:
        samples = [sample for _, sample in self._samples]
        with_inputs = self.nnodes <= MAX_NODES_JOURNALLED_WHOLE
        ending = self.outcome.ending if self.outcome and self._alone else self.ended and self.ended.ending
        return Digest(
            self.nonce,
            self._sequence,
            self.node.host,
            self._board.meeting,
            self.round,
            sample=self._packer.sample(hold_peaks(samples), with_inputs) if samples else None,
            sample_age=round(now - self._samples[-1][0], 3) if samples else 0.0,
            dump_requests=self._dump_requests,
            ending=ending,
            ending_age=round(now - self.ended.at, 3) if self.ended else 0.0,
            asking=self.asking,
            alone=self._alone and bool(self.outcome),
            left=self.left,
        )

    def _take_welcome(self, key: str, value: bytes, now: float) -> None:
        if not (opened := self.seal.unwrap(key, value, Welcome)):
            return
        welcome = opened[0]
        if welcome.nonce != self.nonce or welcome.meeting == self._board.meeting:
            return  # our predecessor's, or one that we have
        if welcome.meeting in self._former_meetings:
            self.seal.ignore("replayed", key)
            return
        # A new node 0 belongs to the next job, unless this one went on with it, as under an elastic launcher.
        if self._board.running and self._samples and self._motion.counted_at <= self._heard_at + self.pace.unheard:
            self.seal.forget(key)
            return
        self._former_meetings.add(self._board.meeting)
        self._board, self._leader = Board(welcome.meeting, 0, welcome.round), Node(0, welcome.host)
        self.round, self._serial = welcome.round, welcome.serial
        self.asking = self.asking and replace(self.asking, round=self.round)
        self._parcel_sent_at, self._news = NEVER, True
        self._hear(now)

    def _take_board(self, value: bytes, now: float) -> None:
        if not (opened := self.seal.unwrap(BOARD_KEY, value, Board)):
            return
        board = opened[0]
        if board.meeting == self._board.meeting and board.sequence > self._board.sequence:
            self._board = board
            self._hear(now)
        elif board.meeting == self._board.meeting or self._in_contact(now):
            self.seal.ignore("replayed", BOARD_KEY)

    def _take_answer(self, key: str, value: bytes) -> None:
        if opened := self.seal.unwrap(key, value, Label):
            label, body = opened
            if label.meeting != self._board.meeting:
                self.seal.ignore("replayed", key)
            elif label.topic == self.asking:
                self.answer = body

    def _passed_over(self) -> bool:
        """Node 0 is beyond this question, and left no answer."""
        topic, board = self.asking, self._board
        if not topic or topic in board.answered:
            return False
        if any(
            done.name == topic.name and (done.round, done.number) > (topic.round, topic.number)
            for done in board.answered
        ):
            return True
        if self.outcome or topic.name == POOL:
            return board.left or board.round > topic.round
        ended = any(order.round == topic.round and order.decision.ending for order in board.orders)
        return board.round == topic.round and (board.running or ended)

    def _hear(self, now: float) -> None:
        self._heard_at, self._awake_when_heard = now, self._awake.elapsed
        if self._complained:
            self._complained = False
            self.info(f"in contact with {self._leader}.")

    def _in_contact(self, now: float) -> bool:
        return now - self._heard_at <= self.pace.unheard

    def _is_silent_for(self, seconds: float) -> bool:
        return self._awake.elapsed - self._awake_when_heard > seconds

    def _complain(self) -> None:
        if self._is_silent_for(self.pace.lost) and not self._complained and not self.cut_off:
            self._complained = True
            why = self.trouble or ("" if self._board.meeting else NOT_LET_IN)
            self.info(
                f"no word from {self._leader}{f': {why}' if why else ''}. "
                "Until there is, this node's silence alone stops nothing, and nothing is restarted."
            )

    def _next_round(self, now: float) -> None:
        super()._next_round(now)
        self._samples.clear()
        self._motion, self._alone = Motion(), False
