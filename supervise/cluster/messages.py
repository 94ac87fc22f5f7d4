"""What supervisors write to the store, and under which keys. Ages travel; times never do."""

from supervise.cluster.packing import PackedSample
from supervise.model.decision import Action, Decision, Ending
from supervise.model.record import Record

SCHEMA = 1
LEADER_STATE_KEY = "leader"


def node_state_key(node: int) -> str:
    return f"state/{node}"


def welcome_key(node: int) -> str:
    return f"welcome/{node}"


def payload_key(node: int) -> str:
    return f"payload/{node}"


def answer_key(name: str) -> str:
    return f"answer/{name}"


class Topic(Record, frozen=True):
    """One question to all nodes. Rounds count the attempts of this session, whatever each run directory calls them."""

    name: str
    round: int
    number: int


class NodeState(Record, frozen=True):
    """A node's state, which it overwrites at each beat. Until it names node 0's session it only asks to be let in."""

    nonce: str  # drawn by the sender at its start
    sequence: int
    host: str
    session: str = ""  # node 0's nonce: a state of another run cannot hold it
    round: int = 0
    sample: PackedSample | None = None
    sample_age: float = 0.0
    dump_requests: int = 0
    ending: Ending | None = None
    ending_age: float = 0.0
    asking: Topic | None = None  # its payload is in the store
    alone: bool = False  # it ended this round without an order
    left: bool = False


class Welcome(Record, frozen=True):
    """Tells a node which session is the live one: a message of another run cannot hold its nonce."""

    session: str
    nonce: str
    host: str
    round: int
    serial: int  # of the last order that it need not follow


class Order(Record, frozen=True):
    """A decision of node 0 that every node carries out."""

    serial: int
    round: int
    decision: Decision
    detailed: tuple[int, ...] = ()  # the nodes that stand out, whose captures are wanted whole


class LeaderState(Record, frozen=True):
    """Node 0's state, which it overwrites at each beat."""

    session: str
    sequence: int
    round: int = 0
    running: bool = False  # the round is being judged
    idle: float = 0.0  # seconds since the last judgement
    status: Decision = Decision(Action.WATCH, "", starting=True)
    orders: tuple[Order, ...] = ()  # the latest, oldest first
    answered: tuple[Topic, ...] = ()  # the latest of each name
    left: bool = False


class PayloadHeader(Record, frozen=True):
    """Heads a payload or an answer."""

    session: str
    nonce: str
    topic: Topic
    sequence: int  # makes each repetition news
