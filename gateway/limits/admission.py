"""One request's claim on its key's limits. The limits go by elapsed time, not by the wall clock."""

from time import monotonic

from bus.catalog import DevKey
from gateway.limits.in_flight import InFlight


class Admission:
    """Each step refuses with 429. Call `release` at the request's end, whichever steps passed."""

    def __init__(self, in_flight: InFlight, key: DevKey) -> None:
        self._in_flight = in_flight
        self._key = key
        self._admitted = False
        self._reserved = 0

    async def check(self) -> None:
        """Refuses a key that is past a limit, and counts nothing."""
        if self._key.max_concurrent:
            await self._in_flight.wait_for_peer_update(self._key, monotonic())
        self._in_flight.check(self._key, monotonic())

    def admit(self) -> None:
        """Counts the request against `rpm` and `max_concurrent`, unless it is counted already."""
        if not self._admitted:
            self._in_flight.admit(self._key, monotonic())
            self._admitted = True

    async def reserve(self, tokens: int) -> None:
        """Holds the tokens that the request is expected to use, against `tpm`."""
        await self._in_flight.wait_for_peer_update(self._key, monotonic(), tokens)
        self._in_flight.reserve(self._key, tokens, monotonic())
        self._reserved = tokens

    def release(self, used_tokens: int) -> None:
        if self._reserved:
            self._in_flight.unreserve(self._key, self._reserved)
        if self._admitted:
            self._in_flight.release(self._key, used_tokens, monotonic())
