"""What each key or tenant with a limit has used in the last minute, in every gateway."""

import math
from collections import defaultdict, deque

from msgspec import Struct

from bus.catalog import DevKey, Tenant
from gateway.errors import ApiError

WINDOW_SECONDS = 60

Holder = DevKey | Tenant  # whose limit it is
Spent = dict[int, tuple[int, int]]  # requests and tokens, by account


class Allowance(Struct, order=True, gc=False):
    """The tighter of two sorts first."""

    remaining: int
    limit: int
    reset_seconds: int  # until all of the limit is free again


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
        if self._total < limit or self.total(now) < limit:
            return 0
        remaining = self._total
        for at, amount in self._spent:
            if (remaining := remaining - amount) < limit:
                return min(WINDOW_SECONDS, math.ceil(at + WINDOW_SECONDS - now))
        return WINDOW_SECONDS

    def allowance(self, limit: int, now: float, held: int = 0) -> Allowance:
        remaining = limit - self.total(now) - held
        age = int(now - self._spent[-1][0]) if self._spent else WINDOW_SECONDS
        return Allowance(remaining if remaining > 0 else 0, limit, WINDOW_SECONDS - age)

    def _expire(self, now: float) -> None:
        while self._spent and self._spent[0][0] + WINDOW_SECONDS <= now:
            self._total -= self._spent.popleft()[1]


class RateLimiter:
    def __init__(self) -> None:
        self.requests: defaultdict[int, Window] = defaultdict(Window)
        self.tokens: defaultdict[int, Window] = defaultdict(Window)
        self._unpublished: Spent = {}

    def check(self, holder: Holder, now: float) -> None:
        """Refuses, with 429, a holder that has spent its minute's requests or tokens."""
        if holder.rpm and (wait := self.requests[holder.account].wait(holder.rpm, now)):
            raise over_limit(holder, f"{holder.rpm} requests a minute", wait)
        if holder.tpm and (wait := self.tokens[holder.account].wait(holder.tpm, now)):
            raise over_limit(holder, f"{holder.tpm} tokens a minute", wait)

    def tokens_left(self, holder: Holder, now: float) -> int:
        return (holder.tpm or 0) - self.tokens[holder.account].total(now)

    def record(self, account: int, requests: int, tokens: int, now: float) -> None:
        self._count(account, requests, tokens, now)
        before = self._unpublished.get(account, (0, 0))
        self._unpublished[account] = (before[0] + requests, before[1] + tokens)

    def take_delta(self) -> Spent:
        """What was spent here since the last call."""
        spent, self._unpublished = self._unpublished, {}
        return spent

    def merge_peer(self, spent: Spent, at: float) -> None:
        for account, (requests, tokens) in spent.items():
            self._count(account, requests, tokens, at)

    def _count(self, account: int, requests: int, tokens: int, at: float) -> None:
        if requests:
            self.requests[account].add(requests, at)
        if tokens:
            self.tokens[account].add(tokens, at)


def subject(holder: Holder) -> str:
    return "This key" if isinstance(holder, DevKey) else f"This key's tenant, `{holder.name}`,"


def over_limit(holder: Holder, limit: str, wait: int) -> ApiError:
    message = f"{subject(holder)} is limited to {limit}. Try again in {wait} s."
    return ApiError(429, "rate_limit_exceeded", message, retry_after=wait)
