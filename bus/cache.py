"""Cache messages: events for the gateways' index, tree reports, and commands to engines."""

import secrets
from typing import Literal, NamedTuple

from msgspec import Struct, field

from bus.catalog import Priority

Tier = Literal["device", "host", "disk"]
Retention = Literal["normal", "session", "protected", "pinned"]
EventKind = Literal["insert", "hit", "split", "merge", "evict", "demote", "promote", "pin", "unpin"]


class Chain(Struct, frozen=True, array_like=True):
    """A prompt as the index sees it. Both arrays are little-endian int64, one item a segment."""

    tenant: str
    hashes: bytes
    tokens: bytes


class Flow(NamedTuple):
    """Whose request it is. Each field is one level of the queue's fair shares."""

    priority: Priority = "normal"
    tenant: str = ""
    key: int = 0
    user: int = 0  # a hash of the end user's name


class RequestEvent(Struct, frozen=True, kw_only=True):
    """The base of the events that describe a request."""

    request_id: str
    gateway: str
    endpoint: str
    chain: Chain  # as much of the prompt as the key's skills cover
    at: float
    estimated_tokens: int = 0  # of the whole prompt, in the chain's measure; 0: the chain is all
    capacity_tokens: int | None = None  # as configured, or as the engine states it
    destination: str = ""  # whose queue counts it
    flow: Flow = Flow()
    static_segments: int = 0  # the head of the chain that unrelated conversations share
    replies: int = 1
    stream: bool = False


class Dispatched(RequestEvent, frozen=True, kw_only=True, tag=True):
    """A gateway sent a request to an endpoint."""


class Queued(RequestEvent, frozen=True, kw_only=True, tag=True):
    """A request waits in a gateway. `endpoint` is where routing would send it."""

    has_cache: bool = False  # `endpoint` holds most of its prompt
    excluded: tuple[str, ...] = ()  # the endpoints that it must not be sent to
    waited_seconds: float = 0.0


class Dequeued(Struct, frozen=True, kw_only=True, tag=True):
    """A request waits no longer. Any gateway may say so, to give the request a place."""

    request_id: str
    endpoint: str = ""  # where to send it; empty: it has left the queue, and has no place


class Answered(Struct, frozen=True, kw_only=True, tag=True):
    """A dispatched request ended. A count that the engine did not report is None."""

    request_id: str
    gateway: str
    endpoint: str
    prompt_tokens: int | None
    cached_tokens: int | None
    at: float
    served: bool = True  # False: it was refused or never arrived, so nothing was cached
    counted_for: str = ""  # the tenant whose traffic it is; empty for the fleet's own requests
    output_tokens: int | None = None  # counted or estimated; None: the reply did not end


class FinishedRequest(Struct, frozen=True, kw_only=True):
    """Tells a worker that follows an engine's KV events which segments a request had."""

    request_id: str
    chain: Chain
    estimated_tokens: int  # of the whole prompt, in the chain's measure
    prompt_tokens: int | None
    cached_tokens: int | None


def request_tag(request_id: str, tenant: str) -> str:
    """The `session_id` by which an engine's KV events name a request."""
    return f"{request_id}/{tenant}"


def read_tag(tag: str) -> tuple[str, str]:
    """The request id and the tenant. Both are empty if this is no tag."""
    request_id, _, tenant = tag.partition("/")
    return (request_id, tenant) if tenant else ("", "")


class Restarted(Struct, frozen=True, kw_only=True, tag=True):
    """An outside engine came back with an empty cache."""

    endpoint: str
    at: float  # what it held before this is gone


class Load(Struct, frozen=True, kw_only=True, tag=True):
    """One gateway's load, for its peers. It replaces that gateway's previous Load."""

    gateway: str
    endpoints: dict[str, tuple[int, int]]  # requests in flight, and tokens still to prefill
    running: dict[int, int]  # requests in flight, by dev key
    reserved: dict[int, int] = {}  # tokens that they are expected to use, by account
    spent: dict[int, tuple[int, int]]  # requests and tokens since its last Load, by account
    at: float
    sequence: int = 0  # numbers the gateway's entries in the stream, to reveal gaps
    first_tokens: tuple[str, ...] = ()  # the streams that have begun since its last Load, by id


class EngineReport(Struct, frozen=True, kw_only=True):
    """The base of an engine's reports. Each kind is numbered from 0 at boot, to reveal gaps."""

    endpoint: str
    boot_id: str
    sequence: int
    whole: bool = False  # a snapshot: it replaces all that came before
    at: float


class MarksReport(EngineReport, frozen=True, kw_only=True, tag=True):
    """Which marks an engine holds. Apply `dropped`, then `held`."""

    dropped: tuple[Chain, ...] = ()  # each one's last mark is gone, with all that follow it
    held: tuple[Chain, ...] = ()
    flushed: bool = False  # a flush dropped them
    block_tokens: int = 0  # set for an outside engine, whose marks' sizes are then estimates


IndexEvent = Dispatched | Answered | Queued | Dequeued | Restarted | MarksReport | Load


class Node(Struct, frozen=True, kw_only=True, gc=False):
    node_id: int
    parent: int | None  # None at the top of a namespace
    tokens: int
    ref_count: int
    last_accessed: float
    hits: int
    tier: Tier = "device"
    retention: Retention = "normal"
    tenant: str


class NodeEvent(Struct, frozen=True, kw_only=True, gc=False):
    kind: EventKind
    node_id: int
    tokens: int  # those inserted, hit, split off or evicted
    tenant: str
    at: float
    reason: str = ""
    age: float = 0.0  # seconds since the node was last used
    hits: int = 0
    parent: int | None = None


class TreeReport(EngineReport, frozen=True, kw_only=True):
    """An engine's tree. `nodes` and `removed` keep a mirror exact; `events` say why."""

    capacity_tokens: int  # 0: unknown to the sender
    nodes: tuple[Node, ...] = ()  # new or changed, as they are now
    removed: tuple[int, ...] = ()
    events: tuple[NodeEvent, ...] = ()
    requests: tuple[tuple[str, int], ...] = ()  # each one's id, and the node that it ended on
    pins: dict[str, int] | None = None  # every pin's tokens, by name; None: as last reported


class SendSnapshot(Struct, frozen=True, kw_only=True, tag=True):
    """Asks for an engine's whole reports, after a gap or on first sight."""

    endpoint: str


class Flush(Struct, frozen=True, kw_only=True, tag=True):
    """Asks ACE engines to drop what is neither locked nor pinned. None is all."""

    destination: str | None = None
    tenant: str | None = None
    flush_id: str = field(default_factory=lambda: secrets.token_hex(8))


class Unpin(Struct, frozen=True, kw_only=True, tag=True):
    name: str


class CloseSession(Struct, frozen=True, kw_only=True, tag=True):
    name: str


EngineCommand = SendSnapshot | Unpin | CloseSession
