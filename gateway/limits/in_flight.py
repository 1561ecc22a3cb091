"""The requests that are running, by endpoint, key and tenant, in this gateway and the others."""

import asyncio
import time

from bus.cache import Load
from gateway.limits.rate_limits import WINDOW_SECONDS, Allowance, Holder, RateLimiter, over_limit

PEER_SECONDS = 3.0  # a gateway with anything running says so every second
PEER_UPDATE_SECONDS = 0.1  # another gateway reports a request's end within this time
PEER_UPDATE_POLLS = 20
_NOTHING = (0, 0)


class InFlight:
    """`now` is always the monotonic clock's."""

    def __init__(self, gateway: str) -> None:
        self._gateway = gateway
        self._endpoints: dict[str, tuple[int, int]] = {}
        self._running: dict[int, int] = {}  # only for keys with a limit
        self._reserved: dict[int, int] = {}  # tokens, only for holders with `tpm`
        self._rate_limiter = RateLimiter()
        self._peers: dict[str, tuple[Load, float]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._endpoints or self._running or self._reserved)

    @property
    def has_busy_peers(self) -> bool:
        return bool(self._peers)

    def of(self, endpoint: str) -> tuple[int, int]:
        """An endpoint's requests in flight and tokens still to prefill, from every gateway."""
        in_flight, queued = self._endpoints.get(endpoint, _NOTHING)
        for load, _ in self._peers.values():
            their_in_flight, their_queued = load.endpoints.get(endpoint, _NOTHING)
            in_flight, queued = in_flight + their_in_flight, queued + their_queued
        return in_flight, queued

    def change(self, endpoint: str, in_flight: int, queued: int) -> None:
        before = self._endpoints.pop(endpoint, _NOTHING)
        if before[0] + in_flight:
            self._endpoints[endpoint] = (before[0] + in_flight, before[1] + queued)

    async def wait_for_peer_update(self, holder: Holder, now: float, tokens: int = 0) -> None:
        """A client's next request may arrive before a peer has reported the end of its last."""
        for _ in range(PEER_UPDATE_POLLS):
            if not self._blocked_only_by_peers(holder, now, tokens):
                return
            await asyncio.sleep(PEER_UPDATE_SECONDS / PEER_UPDATE_POLLS)

    def check(self, holder: Holder, now: float) -> None:
        """Refuses, with 429, a holder that has reached one of its limits."""
        self._rate_limiter.check(holder, now)
        limit = holder.max_concurrent
        if not limit:
            return
        if self._running.get(holder.id, 0) + self._running_elsewhere(holder) >= limit:
            raise over_limit(holder, f"{limit} requests at once", 1)

    def admit(self, holder: Holder, now: float) -> None:
        """Counts a request as running. Call `check` first."""
        if holder.max_concurrent is not None:
            self._running[holder.id] = self._running.get(holder.id, 0) + 1
        if holder.rpm is not None:
            self._rate_limiter.record(holder.id, 1, 0, now)

    def reserve(self, holder: Holder, tokens: int, now: float) -> None:
        """Holds tokens until `unreserve`, or refuses with 429. A lone request always fits."""
        here = self._reserved.get(holder.id, 0)
        held = here + self._reserved_elsewhere(holder) if self._peers else here
        if held and held + tokens > self._rate_limiter.tokens_left(holder, now):
            limit = f"{holder.tpm} tokens a minute, and its running requests hold {held} of them"
            raise over_limit(holder, limit, 1)
        self._reserved[holder.id] = here + tokens

    def unreserve(self, holder: Holder, tokens: int) -> None:
        if left := self._reserved.pop(holder.id) - tokens:
            self._reserved[holder.id] = left

    def release(self, holder: Holder, tokens: int, now: float) -> None:
        """Ends an admitted request. `holder` must be as it was at admission."""
        if holder.max_concurrent is not None and (left := self._running.pop(holder.id) - 1):
            self._running[holder.id] = left
        if holder.tpm is not None:
            self._rate_limiter.record(holder.id, 0, tokens, now)

    def allowances(self, holders: list[Holder], now: float) -> dict[str, Allowance]:
        """For "requests" and "tokens", the limit of which the least is left, if there is one."""
        requests, tokens = [], []
        for holder in holders:
            account = holder.id
            if holder.rpm:
                requests.append(self._rate_limiter.requests[account].allowance(holder.rpm, now))
            if holder.tpm:
                held = self._reserved.get(account, 0)
                held += self._reserved_elsewhere(holder) if self._peers else 0
                tokens.append(self._rate_limiter.tokens[account].allowance(holder.tpm, now, held))
        found = {"requests": min(requests)} if requests else {}
        if tokens:
            found["tokens"] = min(tokens)
        return found

    def to_load(self) -> Load:
        return Load(
            gateway=self._gateway,
            endpoints=dict(self._endpoints),
            running=dict(self._running),
            reserved=dict(self._reserved),
            spent=self._rate_limiter.take_delta(),
            at=time.time(),
        )

    def merge_peer(self, load: Load, now: float, replayed: bool = False) -> None:
        """Only a replayed load, from before this gateway started, is dated by the wall clock."""
        age = time.time() - load.at if replayed else 0.0
        self._peers.pop(load.gateway, None)
        if load.endpoints or load.running or load.reserved:
            self._peers[load.gateway] = (load, now)
        if abs(age) < WINDOW_SECONDS:
            self._rate_limiter.merge_peer(load.spent, now - max(0.0, age))

    def expire(self, now: float) -> None:
        """Forgets the load of gateways that have stopped reporting."""
        self._peers = {
            name: peer for name, peer in self._peers.items() if peer[1] + PEER_SECONDS > now
        }

    def _running_elsewhere(self, holder: Holder) -> int:
        running = 0
        for load, _ in self._peers.values():
            running += load.running.get(holder.id, 0)
        return running

    def _reserved_elsewhere(self, holder: Holder) -> int:
        reserved = 0
        for load, _ in self._peers.values():
            reserved += load.reserved.get(holder.id, 0)
        return reserved

    def _blocked_only_by_peers(self, holder: Holder, now: float, tokens: int) -> bool:
        if tokens:
            here = self._reserved.get(holder.id, 0)
            elsewhere = self._reserved_elsewhere(holder)
            room = max(0, self._rate_limiter.tokens_left(holder, now) - tokens)
        else:
            here, elsewhere = self._running.get(holder.id, 0), self._running_elsewhere(holder)
            room = (holder.max_concurrent or 0) - 1
        return here <= room < here + elsewhere
