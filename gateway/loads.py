"""What is running, and what each key has spent, in this gateway and in the others."""

import asyncio
import math
from collections import defaultdict, deque

from bus.cache import Load
from bus.catalog import DevKey
from gateway.errors import ApiError

WINDOW_SECONDS = 60
PEER_SECONDS = 3.0  # a gateway with anything running says so every second
NEWS_SECONDS = 0.1  # within this, another gateway's word that a request has ended is here
NEWS_POLLS = 20
_NOTHING = (0, 0)


class Window:
    """An amount spent over the last minute, kept by the second."""

    def __init__(self) -> None:
        self._spent: deque[tuple[float, int]] = deque()
        self._total = 0

    def add(self, amount: int, at: float) -> None:
        self._total += amount
        if self._spent and int(at) <= int(self._spent[-1][0]):
            last, before = self._spent.pop()
            at, amount = max(at, last), amount + before
        else:
            self._expire(at)
        self._spent.append((at, amount))

    def wait(self, limit: int, now: float) -> int:
        """The seconds until less than `limit` stands spent."""
        if self._total >= limit:
            self._expire(now)
        if (remaining := self._total) < limit:
            return 0
        for at, amount in self._spent:
            if (remaining := remaining - amount) < limit:
                return min(WINDOW_SECONDS, math.ceil(at + WINDOW_SECONDS - now))
        return WINDOW_SECONDS

    def _expire(self, now: float) -> None:
        while self._spent and self._spent[0][0] + WINDOW_SECONDS <= now:
            self._total -= self._spent.popleft()[1]


class Loads:
    def __init__(self, gateway: str) -> None:
        self._gateway = gateway
        self._endpoints: dict[str, tuple[int, int]] = {}
        self._running: dict[int, int] = {}  # like all that follows, only for keys with a limit
        self._unshared: dict[int, tuple[int, int]] = {}
        self._requests: defaultdict[int, Window] = defaultdict(Window)
        self._tokens: defaultdict[int, Window] = defaultdict(Window)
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

    async def await_news(self, key: DevKey) -> None:
        """A client may send its next request here before we hear that its last ended elsewhere."""
        for _ in range(NEWS_POLLS):
            if not (key.max_concurrent and self._peers):
                return
            here = self._running.get(key.id, 0)
            if not here < key.max_concurrent <= here + self._running_elsewhere(key):
                return
            await asyncio.sleep(NEWS_SECONDS / NEWS_POLLS)

    def admit(self, key: DevKey, now: float) -> None:
        """Counts a request of this key as running, or refuses it with 429."""
        if key.rpm is not None and (wait := self._requests[key.id].wait(key.rpm, now)):
            raise _too_many(f"{key.rpm} requests a minute", wait)
        if key.tpm is not None and (wait := self._tokens[key.id].wait(key.tpm, now)):
            raise _too_many(f"{key.tpm} tokens a minute", wait)
        if key.max_concurrent is not None:
            here = self._running.get(key.id, 0)
            if here + self._running_elsewhere(key) >= key.max_concurrent:
                raise _too_many(f"{key.max_concurrent} requests at once", 1)
            self._running[key.id] = here + 1
        if key.rpm is not None:
            self._spend(key.id, 1, 0, now)

    def dismiss(self, key: DevKey, tokens: int, now: float) -> None:
        """Ends an admitted request. `key` must be as it was at admission."""
        if key.max_concurrent is not None and (left := self._running.pop(key.id) - 1):
            self._running[key.id] = left
        if key.tpm is not None:
            self._spend(key.id, 0, tokens, now)

    def share(self, now: float) -> Load:
        spent, self._unshared = self._unshared, {}
        return Load(
            gateway=self._gateway,
            endpoints=dict(self._endpoints),
            running=dict(self._running),
            spent=spent,
            at=now,
        )

    def hear(self, load: Load, now: float) -> None:
        self._peers.pop(load.gateway, None)
        if load.endpoints or load.running:
            self._peers[load.gateway] = (load, now)
        for key, (requests, tokens) in load.spent.items():
            self._count(key, requests, tokens, min(load.at, now))

    def expire(self, now: float) -> None:
        """Forgets the load of gateways that have fallen silent."""
        self._peers = {
            name: heard for name, heard in self._peers.items() if heard[1] + PEER_SECONDS > now
        }

    def _running_elsewhere(self, key: DevKey) -> int:
        return sum(load.running.get(key.id, 0) for load, _ in self._peers.values())

    def _spend(self, key: int, requests: int, tokens: int, now: float) -> None:
        self._count(key, requests, tokens, now)
        before = self._unshared.get(key, _NOTHING)
        self._unshared[key] = (before[0] + requests, before[1] + tokens)

    def _count(self, key: int, requests: int, tokens: int, at: float) -> None:
        if requests:
            self._requests[key].add(requests, at)
        if tokens:
            self._tokens[key].add(tokens, at)


def _too_many(limit: str, wait: int) -> ApiError:
    message = f"This key is limited to {limit}. Try again in {wait} s."
    return ApiError(429, "rate_limit_exceeded", message, retry_after=wait)
