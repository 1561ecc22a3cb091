"""What each key with a limit has spent in the last minute, in this gateway and in the others."""

import math
from collections import defaultdict, deque

from bus.catalog import DevKey
from gateway.errors import ApiError

WINDOW_SECONDS = 60

Spent = dict[int, tuple[int, int]]  # requests and tokens, by dev key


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

    def total(self, now: float) -> int:
        self._expire(now)
        return self._total

    def wait(self, limit: int, now: float) -> int:
        """The seconds until less than `limit` stands spent."""
        remaining = self.total(now)
        if remaining < limit:
            return 0
        for at, amount in self._spent:
            if (remaining := remaining - amount) < limit:
                return min(WINDOW_SECONDS, math.ceil(at + WINDOW_SECONDS - now))
        return WINDOW_SECONDS

    def _expire(self, now: float) -> None:
        while self._spent and self._spent[0][0] + WINDOW_SECONDS <= now:
            self._total -= self._spent.popleft()[1]


class RateLimiter:
    def __init__(self) -> None:
        self._requests: defaultdict[int, Window] = defaultdict(Window)
        self._tokens: defaultdict[int, Window] = defaultdict(Window)
        self._unpublished: Spent = {}

    def check(self, key: DevKey, now: float) -> None:
        """Refuses, with 429, a key that has spent its minute's requests or tokens."""
        if key.rpm is not None and (wait := self._requests[key.id].wait(key.rpm, now)):
            raise over_limit(f"{key.rpm} requests a minute", wait)
        if key.tpm is not None and (wait := self._tokens[key.id].wait(key.tpm, now)):
            raise over_limit(f"{key.tpm} tokens a minute", wait)

    def tokens_left(self, key: DevKey, now: float) -> int:
        return (key.tpm or 0) - self._tokens[key.id].total(now)

    def record(self, key: int, requests: int, tokens: int, now: float) -> None:
        self._count(key, requests, tokens, now)
        before = self._unpublished.get(key, (0, 0))
        self._unpublished[key] = (before[0] + requests, before[1] + tokens)

    def take_delta(self) -> Spent:
        """What was spent here since the last call."""
        spent, self._unpublished = self._unpublished, {}
        return spent

    def merge_peer(self, spent: Spent, at: float) -> None:
        for key, (requests, tokens) in spent.items():
            self._count(key, requests, tokens, at)

    def _count(self, key: int, requests: int, tokens: int, at: float) -> None:
        if requests:
            self._requests[key].add(requests, at)
        if tokens:
            self._tokens[key].add(tokens, at)


def over_limit(limit: str, wait: int) -> ApiError:
    message = f"This key is limited to {limit}. Try again in {wait} s."
    return ApiError(429, "rate_limit_exceeded", message, retry_after=wait)
