"""A request as the queue sees it. Token counts are the gateway's estimates, except in `Usage`."""

from collections.abc import Sequence

from msgspec import Struct

from bus.cache import Flow


class Usage(Struct, frozen=True, gc=False):
    """A finished request's tokens, as the engine counted them. None: it did not say."""

    prompt: int | None
    cached: int | None
    output: int


class Turn(Struct, eq=False, gc=False):
    """One request of a conversation."""

    flow: Flow
    hashes: Sequence[int]  # one for each segment that a later turn can reuse
    sizes: Sequence[int]  # the tokens in each of those segments
    tokens: int  # of the whole prompt
    arrived_at: float
    static: int = 0  # how many segments unrelated conversations share, such as a system prompt
    places: int = 1  # how many replies it asks for
    stream: bool = True
    excluded: tuple[str, ...] = ()  # the endpoints that it must not be sent to

    # The scheduler fills in the rest.
    previous: "Turn | None" = None  # the conversation's last turn, until this one starts
    is_first: bool = True  # no earlier turn of its conversation was recognised
    is_continued: bool = False  # its conversation's next turn has arrived
    is_warm: bool = False  # it started where its conversation's room was held
    paused: bool = False  # after it finished, its room was given away
    resumes: bool = False  # its previous turn was paused
    anchor: int = -1  # the segment by which the next turn recognises this one
    room: int = 0  # the tokens that it needs in a cache, with its reply
    private_tokens: int = 0  # the part of `room` that no other turn can share
    endpoint: str = ""  # where it runs; while it waits, where routing would send it
    has_cache: bool = False  # while it waits: `endpoint` has most of its prompt cached
    concurrency: int = 0  # the places in use on its endpoint once it had started
    uncached: int = 0  # the tokens that it was expected to prefill
    started_at: float | None = None
    first_token_at: float | None = None
    finished_at: float | None = None
