"""Node 0: merges what every node sees, judges the job, and answers the questions that all nodes ask."""

from collections import deque
from collections.abc import Mapping

from msgspec.structs import replace

from supervise.cluster.absence import NEVER, Absence
from supervise.cluster.endings import AT_ONCE, Node, for_all_nodes, name_nodes, nodes_lost, prevailing
from supervise.cluster.member import MAX_NODES_JOURNALLED_WHOLE, POOL, Member, Setting, Wait, end_with
from supervise.cluster.merging import as_if_stopped, as_last_seen, hold_peaks, merge_nodes
from supervise.cluster.messages import (
    BOARD_KEY,
    Board,
    Label,
    Order,
    Topic,
    Welcome,
    answer_key,
    digest_key,
    parcel_key,
    welcome_key,
)
from supervise.cluster.node_table import Roster, Seat
from supervise.model.decision import Action, Decision, Ending, EndKind
from supervise.model.sample import Sample

ORDERS_ON_BOARD = 6


class Leader(Member):
    def __init__(self, setting: Setting, now: float) -> None:
        super().__init__(setting, now)
        self.roster = Roster(self.nnodes, self.nonce, self.pace, self.seal, now)
        self.parcels: dict[int, bytes] = {}
        self._own = self.roster.seats[0]
        self._own.node = self.node
        self._began = self._judged_at = now
        self._digest_keys = {digest_key(seat.node.number): seat for seat in self.roster.others}
        self._parcel_keys = {parcel_key(seat.node.number): seat for seat in self.roster.others}
        self._status = Board("", 0).status
        self._orders: deque[Order] = deque(maxlen=ORDERS_ON_BOARD)
        self._answers: dict[str, tuple[Topic, bytes]] = {}
        self._answered_at: dict[str, float] = {}
        self._welcomes: dict[str, bytes] = {}
        self._reported: frozenset[Node] | None = None
        self._told_of_wait = self._answering = False
        self._whole: Sample | None = None  # as last judged
        self._unjudged: list[Sample] = []  # this node's, since then
        self._proved_at = NEVER

    @property
    def hurried(self) -> bool:
        """Not while working out an answer, which visits to the store would only slow."""
        return super().hurried and not self._answering

    def writes(self, now: float) -> dict[str, bytes]:
        writes, self._welcomes = self._welcomes, {}
        if not self._news and now - self._sent_at < self.pace.beat:
            return writes
        self._sequence += 1
        awaited = {seat.asking for seat in self.roster.others}
        for name, (topic, body) in self._answers.items():
            sent_at = self._answered_at.get(name, NEVER)
            if sent_at == NEVER or (topic in awaited and now - sent_at >= self.pace.unheard):
                label = Label(self.nonce, self.nonce, topic, self._sequence)
                writes[answer_key(name)] = self.seal.wrap(answer_key(name), label, body)
                self._answered_at[name] = now
        board = Board(
            self.nonce,
            self._sequence,
            self.round,
            running=self._own.sample is not None,
            idle=round(now - self._judged_at, 1),
            status=self._status,
            orders=tuple(self._orders),
            answered=tuple(topic for topic, _ in self._answers.values()),
            left=self.left,
        )
        self._sent_at, self._news = now, False
        return writes | {BOARD_KEY: self.seal.wrap(BOARD_KEY, board)}

    def reads(self) -> list[str]:
        return [*(key for key, seat in self._parcel_keys.items() if self._has_parcel(seat)), *self._digest_keys]

    def receive(self, values: Mapping[str, bytes], now: float) -> None:
        self.roster.note_visit(now)
        for key, value in values.items():
            if (seat := self._parcel_keys.get(key)) and self._has_parcel(seat):
                self._take_parcel(seat, value)
        # A node that comes late follows only an END: the dumps before it are long over.
        serial = self._orders[-1].serial - bool(self._end_order()) if self._orders else 0
        for key, value in values.items():
            if not (seat := self._digest_keys.get(key)) or not self.seal.is_new(key, value):
                continue
            if (hello := self.roster.take(seat, value, now)) and not self.left:
                welcome = Welcome(self.nonce, hello.nonce, self.node.host, self.round, serial)
                place = welcome_key(seat.node.number)
                self._welcomes[place] = self.seal.wrap(place, welcome)

    def end_here(self, ending: Ending, now: float) -> None:
        super().end_here(ending, now)
        self._own.ended = self.ended
        if self.ended and ending.kind in AT_ONCE and not self._end_order():
            self._order(end_with(for_all_nodes(self.ended), self._status))

    def ask(self, name: str, body: bytes, within: float, now: float) -> None:
        super().ask(name, body, within, now)
        self.parcels, self._told_of_wait = {}, False

    def wait(self, now: float) -> Wait:
        assert self.asking
        starting = not self.outcome and self.asking.name != POOL
        if self.cut_off or self.signalled or (starting and self._called_off()):
            return Wait.HOPELESS
        awaited = [seat.node for seat in self.roster.others if self._is_awaited(seat, starting, now)]
        waited = now - self._asked_at
        if awaited and waited < self._within:
            if starting and waited > self.pace.lost and not self._told_of_wait:
                self._told_of_wait = True
                self.info(f"waiting for {name_nodes(awaited)}{self._why_not()}.")
            return Wait.PENDING
        self._answering = True
        return Wait.READY if self.parcels or not self.trouble else Wait.HOPELESS

    def answer(self, body: bytes) -> None:
        assert self.asking
        self._answers[self.asking.name] = self.asking, body
        self._answered_at.pop(self.asking.name, None)
        self._news = True

    def close_question(self, now: float) -> None:
        super().close_question(now)
        self.parcels, self._answering = {}, False

    def may_go(self, now: float) -> bool:
        """The store goes with us, and the last order or answer with it."""
        if self.cut_off or self.trouble:
            return True
        return all(
            seat.left or self._is_done(seat) or not self.roster.is_heard(seat, now) for seat in self.roster.others
        )

    def _is_done(self, seat: Seat) -> bool:
        """Having been signalled it needs nothing more from us."""
        return bool(seat.ended and seat.ended.ending.kind is EndKind.SIGNALLED)

    def _confer(self, sample: Sample, now: float) -> tuple[Sample, Decision]:
        self._own.motion.see(sample, now)
        self._unjudged.append(sample)
        self.roster.dump_requested |= sample.dump_requested
        if self._whole and now - self._judged_at < self.pace.judging and not self._end_order():
            return self._whole, self._status
        self._own.sample, self._own.sampled_at, self._judged_at = hold_peaks(self._unjudged), now, now
        self._unjudged = []
        absences = self.roster.absences(now)
        self._report(absences, now)
        self._whole = self._merge(absences, now, self.nnodes <= MAX_NODES_JOURNALLED_WHOLE)
        if not self._end_order():
            self._whole, decision = self._judge_whole(self._whole, absences, now)
            self._status = replace(decision, action=Action.WATCH, ending=None, proof="")
            if decision.action is Action.WATCH:
                return self._whole, decision
            self._order(decision)
        self._serial = self._orders[-1].serial
        return self._whole, self._orders[-1].decision

    def _judge_whole(self, whole: Sample, absences: Mapping[Node, Absence], now: float) -> tuple[Sample, Decision]:
        ending, deciding = self._ending(absences, now)
        requested, self.roster.dump_requested = self.roster.dump_requested, False
        judged = whole = replace(whole, ending=ending, blind=whole.blind or deciding, dump_requested=requested)
        stalled = self._status.stalled_for
        # Records that have proved nothing for long will hardly start to.
        proof_is_due = stalled and now - self._proved_at >= self.pace.proving * min(max(stalled / 15, 1), 4)
        if proof_is_due and self.nnodes > MAX_NODES_JOURNALLED_WHOLE:
            judged, self._proved_at = replace(whole, ranks=self._merge(absences, now, True).ranks), now
        suspects = tuple(node for node, absence in absences.items() if absence.explains_a_stall and not ending)
        return whole, self._judge(judged, suspects)

    def _merge(self, absences: Mapping[Node, Absence], now: float, with_records: bool) -> Sample:
        samples, blind = [], False
        for seat in self.roster.seats:
            absence = absences.get(seat.node)
            if absence:
                blind |= not absence.explains_a_stall
            elif not seat.ended:
                blind |= now - seat.sampled_at > self.pace.unheard
            if seat.sample is None:
                continue
            if absence is Absence.WITH_THE_JOB or (seat.ended and seat.nonce and not self.roster.is_heard(seat, now)):
                samples.append(as_if_stopped(seat.sample))
            elif absence:  # and without its records, which are too old to prove anything
                samples.append(as_last_seen(seat.sample))
            else:
                samples.append(self.roster.with_records(seat, seat.sample) if with_records else seat.sample)
        whole = merge_nodes(samples)
        return replace(whole, blind=whole.blind or blind)

    def _ending(self, absences: Mapping[Node, Absence], now: float) -> tuple[Ending | None, bool]:
        """The job's ending, and whether one is certain but still being weighed."""
        endings = [seat.ended for seat in self.roster.seats if seat.ended]
        if not endings:
            return None, False
        first = prevailing(endings)
        kind = first.ending.kind
        rest = [seat for seat in self.roster.seats if not seat.ended]
        if kind is EndKind.FINISHED and any(self._may_yet_end(seat, now) for seat in rest):
            return None, False
        if kind is EndKind.CRASHED and not self.cut_off:
            # Ranks die of a lost peer sooner than its silence shows: first hear from everybody.
            unsure = any(
                seat.heard_at < first.at + self.pace.beat and absences.get(seat.node, Absence.RECENT) is Absence.RECENT
                for seat in rest
                if seat is not self._own
            )
            if unsure and now - first.at < self.pace.lost + self.pace.unheard:
                return None, True
            if lost := self._behind_crash(absences, first.at):
                self.lost = lost
                return nodes_lost(lost, f"then {for_all_nodes(first).reason}"), False
        return for_all_nodes(first), False

    def _may_yet_end(self, seat: Seat, now: float) -> bool:
        return seat is self._own or not (self.cut_off or self.roster.is_gone(seat, now))

    def _behind_crash(self, absences: Mapping[Node, Absence], crashed_at: float) -> tuple[Node, ...]:
        """A job that fails at once did not fail for want of a node that is yet to come."""
        waited = crashed_at - self._began > self.pace.lost
        return tuple(node for node, absence in absences.items() if absence.explains_a_crash and (node.host or waited))

    def _order(self, decision: Decision) -> None:
        serial = self._orders[-1].serial + 1 if self._orders else 1
        detailed = () if decision.action is Action.WARN else self.roster.standing_out()
        self._orders.append(Order(serial, self.round, decision, detailed))
        self._news = True

    def _end_order(self) -> Order | None:
        last = self._orders[-1] if self._orders else None
        return last if last and last.round == self.round and last.decision.action is Action.END else None

    def _called_off(self) -> bool:
        return any(seat.ended and seat.ended.ending.kind is EndKind.SIGNALLED for seat in self.roster.seats)

    def _is_awaited(self, seat: Seat, starting: bool, now: float) -> bool:
        assert self.asking
        if seat.node.number in self.parcels or seat.round > self.round:
            return False
        if starting:  # one that left may be replaced; one that is already running has nothing to settle
            return seat.sample is None
        if self.asking.name == POOL and (seat.alone or not seat.sample):
            return False
        return not self.roster.is_gone(seat, now) and not self._is_done(seat)

    def _has_parcel(self, seat: Seat) -> bool:
        return bool(self.asking) and seat.asking == self.asking and seat.node.number not in self.parcels

    def _take_parcel(self, seat: Seat, value: bytes) -> None:
        key = parcel_key(seat.node.number)
        if self.seal.is_new(key, value) and (opened := self.seal.unwrap(key, value, Label)):
            label, body = opened
            if (label.meeting, label.nonce) != (self.nonce, seat.nonce):
                self.seal.ignore("replayed", key)
            elif label.topic == self.asking:
                self.parcels[seat.node.number] = body

    def _next_round(self, now: float) -> None:
        super()._next_round(now)
        self.roster.next_round()
        self._whole, self._unjudged = None, []
        self._status = Board("", 0).status

    def _report(self, absences: Mapping[Node, Absence], now: float) -> None:
        seats = self.roster.seats
        silent = frozenset(node for node in absences if self.roster.is_gone(seats[node.number], now))
        if self.cut_off or silent == self._reported:
            return
        if silent - (self._reported or frozenset()):
            self.info(
                f"no word from {name_nodes(sorted(silent))}{self._why_not()}. "
                "While the job moves on it is left alone, and a hang may go unseen."
            )
            self._reported = silent
        elif not absences:
            self.info(f"all {self.nnodes} nodes are in contact.")
            self._reported = silent

    def _why_not(self) -> str:
        return f": {self.trouble}" if self.trouble else ""
