"""A request that waits or runs, in this gateway or in another."""

from collections.abc import Sequence
from typing import Protocol, Self

from bus.cache import Queued, RequestEvent
from gateway.errors import ApiError
from gateway.queue import Turn


class Waiter(Protocol):
    """A request of this gateway, while it waits. Exactly one of these calls ends the wait."""

    def send_to(self, urls: Sequence[str]) -> str:
        """Returns the endpoint that it chose."""

    def refuse(self, error: ApiError) -> None: ...

    def route_again(self) -> None:
        """No endpoint that it was waiting for is left, or it may now pass the queue."""


class Ticket(Turn, eq=False, gc=False, kw_only=True):
    request_id: str
    gateway: str
    destination: str
    seems_too_long: bool = False  # for its model's window
    wake_seconds: float = 0.0  # the part of its wait in which its model was waking

    @classmethod
    def of(cls, event: RequestEvent, now: float, counts_room: bool) -> Self:
        """Unless it `counts_room`, the prompt's segments are left out, which saves their cost."""
        chain = event.chain
        ticket = cls(
            event.flow,
            memoryview(chain.hashes).cast("q") if counts_room else (),
            memoryview(chain.tokens).cast("q") if counts_room else (),
            event.estimated_tokens,
            now,
            event.static_segments,
            event.replies,
            event.stream,
            endpoint=event.endpoint,
            request_id=event.request_id,
            gateway=event.gateway,
            destination=event.destination,
        )
        if isinstance(event, Queued):
            ticket.arrived_at -= event.waited_seconds
            ticket.has_cache, ticket.excluded = event.has_cache, event.excluded
        return ticket
