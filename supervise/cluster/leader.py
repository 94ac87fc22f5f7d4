"""Node 0: merges what every node sees, judges the job, and answers the questions that all nodes ask."""

from collections import deque
from collections.abc import Mapping

from msgspec.structs import replace

from supervise.cluster import messages
from supervise.cluster.absence import NEVER, Absence
from supervise.cluster.endings import AT_ONCE, Node, for_all_nodes, name_nodes, nodes_lost, prevailing
from supervise.cluster.member import MAX_NODES_JOURNALLED_WHOLE, VERDICT, Member, MemberConfig, QuestionState, end_with
from supervise.cluster.merging import as_if_stopped, as_last_seen, hold_peaks, merge_nodes
from supervise.cluster.messages import LEADER_STATE_KEY, LeaderState, Order, PayloadHeader, Topic, Welcome
from supervise.cluster.node_table import NodeEntry, NodeTable
from supervise.model.decision import Action, Decision, Ending, EndKind
from supervise.model.sample import Sample

ORDERS_KEPT = 6


class Leader(Member):
    """The protocol of node 0."""

    def __init__(self, setting: MemberConfig, now: float) -> None:
        super().__init__(setting, now)
        self.table = NodeTable(self.nnodes, self.nonce, self.intervals, self.signer, now)
        self.payloads: dict[int, bytes] = {}
        self._own = self.table.entries[0]
        self._own.node = self.node
        self._began = self._judged_at = now
        self._node_state_keys = {messages.node_state_key(entry.node.number): entry for entry in self.table.others}
        self._payload_keys = {messages.payload_key(entry.node.number): entry for entry in self.table.others}
        self._status = LeaderState("", 0).status
        self._orders: deque[Order] = deque(maxlen=ORDERS_KEPT)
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
        if not self._news and now - self._sent_at < self.intervals.beat:
            return writes
        self._sequence += 1
        awaited = {entry.asking for entry in self.table.others}
        for name, (topic, body) in self._answers.items():
            sent_at = self._answered_at.get(name, NEVER)
            if sent_at == NEVER or (topic in awaited and now - sent_at >= self.intervals.unheard):
                header = PayloadHeader(self.nonce, self.nonce, topic, self._sequence)
                writes[messages.answer_key(name)] = self.signer.wrap(messages.answer_key(name), header, body)
                self._answered_at[name] = now
        leader_state = LeaderState(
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
        return writes | {LEADER_STATE_KEY: self.signer.wrap(LEADER_STATE_KEY, leader_state)}

    def reads(self) -> list[str]:
        return [*(key for key, entry in self._payload_keys.items() if self._has_payload(entry)), *self._node_state_keys]

    def receive(self, values: Mapping[str, bytes], now: float) -> None:
        self.table.note_visit(now)
        for key, value in values.items():
            if (entry := self._payload_keys.get(key)) and self._has_payload(entry):
                self._take_payload(entry, value)
        # A node that comes late follows only an END: the dumps before it are long over.
        serial = self._orders[-1].serial - bool(self._end_order()) if self._orders else 0
        for key, value in values.items():
            if not (entry := self._node_state_keys.get(key)) or not self.signer.is_new(key, value):
                continue
            if (hello := self.table.take(entry, value, now)) and not self.left:
                welcome = Welcome(self.nonce, hello.nonce, self.node.host, self.round, serial)
                place = messages.welcome_key(entry.node.number)
                self._welcomes[place] = self.signer.wrap(place, welcome)

    def end_here(self, ending: Ending, now: float) -> None:
        super().end_here(ending, now)
        self._own.ended = self.ended
        if self.ended and ending.kind in AT_ONCE and not self._end_order():
            self._order(end_with(for_all_nodes(self.ended), self._status))

    def ask(self, name: str, body: bytes, within: float, now: float) -> None:
        super().ask(name, body, within, now)
        self.payloads, self._told_of_wait = {}, False

    def wait(self, now: float) -> QuestionState:
        assert self.asking
        starting = not self.outcome and self.asking.name != VERDICT
        if self.cut_off or self.signalled or (starting and any(map(self._was_signalled, self.table.entries))):
            return QuestionState.HOPELESS
        awaited = [entry.node for entry in self.table.others if self._is_awaited(entry, starting, now)]
        waited = now - self._asked_at
        if awaited and waited < self._within:
            if starting and waited > self.intervals.lost and not self._told_of_wait:
                self._told_of_wait = True
                self.info(f"waiting for {name_nodes(awaited)}{self._why_not()}.")
            return QuestionState.PENDING
        self._answering = True
        return QuestionState.READY if self.payloads or not self.trouble else QuestionState.HOPELESS

    def answer(self, body: bytes) -> None:
        assert self.asking
        self._answers[self.asking.name] = self.asking, body
        self._answered_at.pop(self.asking.name, None)
        self._news = True

    def close_question(self, now: float) -> None:
        super().close_question(now)
        self.payloads, self._answering = {}, False

    def may_go(self, now: float) -> bool:
        """The store goes with us, and the last order or answer with it."""
        if self.cut_off or self.trouble:
            return True
        present = (entry for entry in self.table.others if not entry.left and self.table.is_heard(entry, now))
        return all(map(self._was_signalled, present))

    def _was_signalled(self, entry: NodeEntry) -> bool:
        """Having been signalled it needs nothing more from us."""
        return bool(entry.ended and entry.ended.ending.kind is EndKind.SIGNALLED)

    def _decide(self, sample: Sample, now: float) -> tuple[Sample, Decision]:
        self._own.motion.see(sample, now)
        self._unjudged.append(sample)
        self.table.dump_requested |= sample.dump_requested
        if self._whole and now - self._judged_at < self.intervals.judging and not self._end_order():
            return self._whole, self._status
        self._own.sample, self._own.sampled_at, self._judged_at = hold_peaks(self._unjudged), now, now
        self._unjudged = []
        absences = self.table.absences(now)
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
        requested, self.table.dump_requested = self.table.dump_requested, False
        judged = whole = replace(whole, ending=ending, blind=whole.blind or deciding, dump_requested=requested)
        stalled = self._status.stalled_for
        # Records that have proved nothing for long will hardly start to.
        proof_is_due = stalled and now - self._proved_at >= self.intervals.proving * min(max(stalled / 15, 1), 4)
        if proof_is_due and self.nnodes > MAX_NODES_JOURNALLED_WHOLE:
            judged, self._proved_at = replace(whole, ranks=self._merge(absences, now, True).ranks), now
        suspects = tuple(node for node, absence in absences.items() if absence.explains_a_stall and not ending)
        return whole, self._judge(judged, suspects)

    def _merge(self, absences: Mapping[Node, Absence], now: float, with_records: bool) -> Sample:
        samples, blind = [], False
        for entry in self.table.entries:
            absence = absences.get(entry.node)
            if absence:
                blind |= not absence.explains_a_stall
            elif not entry.ended:
                blind |= now - entry.sampled_at > self.intervals.unheard
            if entry.sample is None:
                continue
            if absence is Absence.WITH_THE_JOB or (entry.ended and entry.nonce and not self.table.is_heard(entry, now)):
                samples.append(as_if_stopped(entry.sample))
            elif absence:  # and without its records, which are too old to prove anything
                samples.append(as_last_seen(entry.sample))
            else:
                samples.append(self.table.with_records(entry, entry.sample) if with_records else entry.sample)
        whole = merge_nodes(samples)
        return replace(whole, blind=whole.blind or blind)

    def _ending(self, absences: Mapping[Node, Absence], now: float) -> tuple[Ending | None, bool]:
        """The job's ending, and whether one is certain but still being weighed."""
        endings = [entry.ended for entry in self.table.entries if entry.ended]
        if not endings:
            return None, False
        first = prevailing(endings)
        kind = first.ending.kind
        rest = [entry for entry in self.table.entries if not entry.ended]
        may_yet_end = (entry is self._own or not (self.cut_off or self.table.is_gone(entry, now)) for entry in rest)
        if kind is EndKind.FINISHED and any(may_yet_end):
            return None, False
        if kind is EndKind.CRASHED and not self.cut_off:
            # Ranks die of a lost peer sooner than its silence shows: first hear from everybody.
            unsure = any(
                entry.heard_at < first.at + self.intervals.beat
                and absences.get(entry.node, Absence.RECENT) is Absence.RECENT
                for entry in rest
                if entry is not self._own
            )
            if unsure and now - first.at < self.intervals.lost + self.intervals.unheard:
                return None, True
            if lost := self._behind_crash(absences, first.at):
                self.lost = lost
                return nodes_lost(lost, f"then {for_all_nodes(first).reason}"), False
        return for_all_nodes(first), False

    def _behind_crash(self, absences: Mapping[Node, Absence], crashed_at: float) -> tuple[Node, ...]:
        """A job that fails at once did not fail for want of a node that is yet to come."""
        waited = crashed_at - self._began > self.intervals.lost
        return tuple(node for node, absence in absences.items() if absence.explains_a_crash and (node.host or waited))

    def _order(self, decision: Decision) -> None:
        serial = self._orders[-1].serial + 1 if self._orders else 1
        detailed = () if decision.action is Action.WARN else self.table.standing_out()
        self._orders.append(Order(serial, self.round, decision, detailed))
        self._news = True

    def _end_order(self) -> Order | None:
        last = self._orders[-1] if self._orders else None
        return last if last and last.round == self.round and last.decision.action is Action.END else None

    def _is_awaited(self, entry: NodeEntry, starting: bool, now: float) -> bool:
        assert self.asking
        if entry.node.number in self.payloads or entry.round > self.round:
            return False
        if starting:  # one that left may be replaced; one that is already running has nothing to settle
            return entry.sample is None
        if self.asking.name == VERDICT and (entry.alone or not entry.sample):
            return False
        return not self.table.is_gone(entry, now) and not self._was_signalled(entry)

    def _has_payload(self, entry: NodeEntry) -> bool:
        return bool(self.asking) and entry.asking == self.asking and entry.node.number not in self.payloads

    def _take_payload(self, entry: NodeEntry, value: bytes) -> None:
        key = messages.payload_key(entry.node.number)
        if self.signer.is_new(key, value) and (opened := self.signer.unwrap(key, value, PayloadHeader)):
            header, body = opened
            if (header.session, header.nonce) != (self.nonce, entry.nonce):
                self.signer.ignore("replayed", key)
            elif header.topic == self.asking:
                self.payloads[entry.node.number] = body

    def _next_round(self, now: float) -> None:
        super()._next_round(now)
        self.table.next_round()
        self._whole, self._unjudged = None, []
        self._status = LeaderState("", 0).status

    def _report(self, absences: Mapping[Node, Absence], now: float) -> None:
        entries = self.table.entries
        silent = frozenset(node for node in absences if self.table.is_gone(entries[node.number], now))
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
