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


class _Second(Struct, gc=False):
    at: float  # of its last addition
    amount: int


class Window:
    """An amount spent over the last minute, kept by the second."""

    __slots__ = ("_expires_at", "_latest_at", "_spent", "_total")

    def __init__(self) -> None:
        self._spent: deque[_Second] = deque()
        self._total = 0
        self._latest_at = -math.inf
        self._expires_at = math.inf  # the oldest second is kept at least until then

    def add(self, amount: int, at: float) -> None:
        if self._spent and at // 1 <= self._latest_at // 1:
            latest = self._spent[-1]
            if at > self._latest_at:
                latest.at = self._latest_at = at
            latest.amount += amount
        else:
            if not self._spent or at >= self._expires_at:
                self._expires_at = min(self._expire(at), at + WINDOW_SECONDS)
            self._spent.append(_Second(at, amount))
            self._latest_at = at
        self._total += amount

    def total(self, now: float) -> int:
        if now >= self._expires_at:
            self._expires_at = self._expire(now)
        return self._total

    def wait(self, limit: int, now: float) -> int:
        """The seconds until less than `limit` stands spent."""
        if self._total < limit or self.total(now) < limit:
            return 0
        remaining = self._total
        for second in self._spent:
            if (remaining := remaining - second.amount) < limit:
                return min(WINDOW_SECONDS, math.ceil(second.at + WINDOW_SECONDS - now))
        return WINDOW_SECONDS

    def allowance(self, limit: int, now: float, held: int = 0) -> Allowance:
        total = self._total if now < self._expires_at else self.total(now)
        reset = WINDOW_SECONDS - int(now - self._latest_at) if total else 0
        return Allowance(limit - total - held if limit > total + held else 0, limit, reset)

    def _expire(self, now: float) -> float:
        """Drops what is a minute old, and returns when the oldest of the rest will be."""
        while self._spent and self._spent[0].at + WINDOW_SECONDS <= now:
            self._total -= self._spent.popleft().amount
        return self._spent[0].at + WINDOW_SECONDS if self._spent else math.inf


class RateLimiter:
    def __init__(self) -> None:
        self.requests: defaultdict[int, Window] = defaultdict(Window)
        self.tokens: defaultdict[int, Window] = defaultdict(Window)
        self._unpublished: Spent = {}

    def check(self, holder: Holder, now: float) -> None:
        """Refuses, with 429, a holder that has spent its minute's requests or tokens."""
        if holder.rpm and (wait := self.requests[holder.id].wait(holder.rpm, now)):
            raise over_limit(holder, f"{holder.rpm} requests a minute", wait)
        if holder.tpm and (wait := self.tokens[holder.id].wait(holder.tpm, now)):
            raise over_limit(holder, f"{holder.tpm} tokens a minute", wait)

    def tokens_left(self, holder: Holder, now: float) -> int:
        return (holder.tpm or 0) - self.tokens[holder.id].total(now)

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
