"""What an ACE engine is told: by its worker at launch, and by the gateway with each request."""

from msgspec import Struct

from bus.cache import Flow
from bus.catalog import Placement

DIRECTIVE_FIELD = "ace_cache"
TOOLS = -1
GRPC_METHOD = "/ace.Engine/Call"


class Launch(Struct, frozen=True, kw_only=True):
    placement: Placement
    device: str = "cpu"
    threads: int = 1
    neighbours: int = 1  # engines that share the device's memory, this one included
    host: str = "127.0.0.1"
    port: int = 0  # 0, or taken by now: any free one
    advertise: str = ""  # the address that others reach it at, if that is not `host`
    kv_folder: str = ""  # this engine's own, the same after a restart; holds its disk tier


class Mark(Struct, frozen=True, array_like=True, gc=False):
    """Where a segment ends in the prompt, and the hash of the chain up to there."""

    hash: int  # signed, 64 bits
    message: int  # an index into `messages`, or TOOLS; a plain `prompt` is message 0
    offset: int | None = None  # characters of the message's text; None is the message's end


class Hold(Struct, frozen=True):
    """Keep a prefix under this name, in place of what the name held before."""

    name: str
    seconds: float | None = None  # None: until it is released


class CacheDirective(Struct, frozen=True, kw_only=True):
    """Tells an engine how to cache a request. It is sent in the body, as DIRECTIVE_FIELD."""

    namespace: str  # KV is never shared across namespaces
    tenant: str
    flow: Flow = Flow()  # whose share of the engine it counts against, within `tenant`
    marks: tuple[Mark, ...] = ()
    # Reuse and keep the prompt up to the end of this many marks. None: all, and the reply too.
    reuse_marks: int | None = None
    # Protect the prompt up to the end of this many marks, once that prefix recurs.
    protect_marks: int = 0
    request_id: str = ""  # shown in the console
    session: Hold | None = None  # on all that is kept of the prompt and the reply
    pin: Hold | None = None  # on the prompt, up to its last mark
    pull_from: str = ""  # the URL of an ACE engine that holds more of the prompt
    # Upper bound on the reported `cached_tokens`: what `pull_from` has just prefilled is no hit.
    most_cached: int | None = None


class Call(Struct, frozen=True):
    """The one message of a call to GRPC_METHOD, in msgpack. The token travels as metadata."""

    path: str
    body: bytes = b""


class Head(Struct, frozen=True):
    """The first reply to a Call, in msgpack. Those after it are the body, as HTTP would send it."""

    status: int
    content_type: str
