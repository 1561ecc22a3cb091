"""One request's claim on the limits of its key and its tenant."""

from time import monotonic

from gateway.limits.in_flight import InFlight
from gateway.limits.rate_limits import Allowance, Holder


class Admission:
    """Each step refuses with 429. Call `release` at the request's end, whichever steps passed.

    The limits go by elapsed time, not by the wall clock.
    """

    def __init__(self, in_flight: InFlight, *holders: Holder) -> None:
        self._in_flight = in_flight
        self._holders: list[Holder] = []  # those that have a limit
        self.limits_tokens = False
        for holder in holders:
            if holder.rpm or holder.tpm or holder.max_concurrent:
                self._holders.append(holder)
                self.limits_tokens |= holder.tpm is not None
        self._admitted = False
        self._reserved: list[tuple[Holder, int]] = []

    async def check(self) -> None:
        """Refuses a request that is past a limit, and counts nothing."""
        for holder in self._holders:
            if holder.max_concurrent and self._in_flight.has_busy_peers:
                await self._in_flight.wait_for_peer_update(holder, monotonic())
            self._in_flight.check(holder, monotonic())

    def admit(self) -> None:
        """Counts the request against `rpm` and `max_concurrent`, unless it is counted already."""
        if self._holders and not self._admitted:
            now = monotonic()
            for holder in self._holders:
                self._in_flight.check(holder, now)
            for holder in self._holders:
                self._in_flight.admit(holder, now)
            self._admitted = True

    async def reserve(self, tokens: int) -> None:
        """Holds the tokens that the request is expected to use, against `tpm`."""
        for holder in self._holders:
            if holder.tpm:
                if self._in_flight.has_busy_peers:
                    await self._in_flight.wait_for_peer_update(holder, monotonic(), tokens)
                self._in_flight.reserve(holder, tokens, monotonic())
                self._reserved.append((holder, tokens))

    def release(self, used_tokens: int) -> None:
        for holder, tokens in self._reserved:
            self._in_flight.unreserve(holder, tokens)
        if self._admitted:
            for holder in self._holders:
                self._in_flight.release(holder, used_tokens, monotonic())

    def allowances(self) -> dict[str, Allowance]:
        return self._in_flight.allowances(self._holders, monotonic()) if self._holders else {}
