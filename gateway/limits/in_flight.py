"""The requests that are running, by endpoint and by key, in this gateway and in the others."""

import asyncio

from bus.cache import Load
from bus.catalog import DevKey
from gateway.limits.rate_limits import RateLimiter, over_limit

PEER_SECONDS = 3.0  # a gateway with anything running says so every second
PEER_UPDATE_SECONDS = 0.1  # another gateway reports a request's end within this time
PEER_UPDATE_POLLS = 20
_NOTHING = (0, 0)


class InFlight:
    def __init__(self, gateway: str) -> None:
        self._gateway = gateway
        self._endpoints: dict[str, tuple[int, int]] = {}
        self._running: dict[int, int] = {}  # only for keys with a limit
        self._rate_limiter = RateLimiter()
        self._peers: dict[str, tuple[Load, float]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._endpoints or self._running)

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

    async def wait_for_peer_update(self, key: DevKey) -> None:
        """A client's next request may arrive before a peer has reported the end of its last."""
        for _ in range(PEER_UPDATE_POLLS):
            if not (key.max_concurrent and self._peers):
                return
            here = self._running.get(key.id, 0)
            if not here < key.max_concurrent <= here + self._running_elsewhere(key):
                return
            await asyncio.sleep(PEER_UPDATE_SECONDS / PEER_UPDATE_POLLS)

    def admit(self, key: DevKey, now: float) -> None:
        """Counts a request of this key as running, or refuses it with 429."""
        self._rate_limiter.check(key, now)
        if key.max_concurrent is not None:
            here = self._running.get(key.id, 0)
            if here + self._running_elsewhere(key) >= key.max_concurrent:
                raise over_limit(f"{key.max_concurrent} requests at once", 1)
            self._running[key.id] = here + 1
        if key.rpm is not None:
            self._rate_limiter.record(key.id, 1, 0, now)

    def release(self, key: DevKey, tokens: int, now: float) -> None:
        """Ends an admitted request. `key` must be as it was at admission."""
        if key.max_concurrent is not None and (left := self._running.pop(key.id) - 1):
            self._running[key.id] = left
        if key.tpm is not None:
            self._rate_limiter.record(key.id, 0, tokens, now)

    def to_load(self, now: float) -> Load:
        return Load(
            gateway=self._gateway,
            endpoints=dict(self._endpoints),
            running=dict(self._running),
            spent=self._rate_limiter.take_delta(),
            at=now,
        )

    def merge_peer(self, load: Load, now: float) -> None:
        self._peers.pop(load.gateway, None)
        if load.endpoints or load.running:
            self._peers[load.gateway] = (load, now)
        self._rate_limiter.merge_peer(load.spent, min(load.at, now))

    def expire(self, now: float) -> None:
        """Forgets the load of gateways that have stopped reporting."""
        self._peers = {
            name: peer for name, peer in self._peers.items() if peer[1] + PEER_SECONDS > now
        }

    def _running_elsewhere(self, key: DevKey) -> int:
        return sum(load.running.get(key.id, 0) for load, _ in self._peers.values())
