"""What engines post to each other's PATH, in msgpack. The source keeps nothing between calls."""

from typing import Annotated

from msgspec import Meta, Struct

from workers.engine.cache.marks import MarkHash

PATH = "/ace/prefix"

Count = Annotated[int, Meta(ge=0, le=2**31)]


class PrefixMessage(Struct, frozen=True):
    identity: str  # of the caller's weights and KV format
    namespace: str
    key: bytes  # the tokens, as int64


class Probe(PrefixMessage, frozen=True, tag=True):
    """How many of these tokens are usable, from any tier? The reply is that number."""


class Read(PrefixMessage, frozen=True, tag=True):
    """The reply is these positions' slots, as raw rows. The whole key must be usable."""

    component: str
    start: Count
    stop: Count


class Handover(PrefixMessage, frozen=True, tag=True):
    """Pull this from an engine that is stopping. The reply is whether there is room for more."""

    source: str
    marks: tuple[tuple[MarkHash, Count], ...]
    idle_seconds: float


Message = Probe | Read | Handover
