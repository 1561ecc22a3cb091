"""What outlasts a request: pins, sessions, and static prefixes that recur."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bus.engine import Hold
from radix_cache import FULL, STATE, WINDOW, PinRefused, Prefix
from workers.engine.cache.allocator import PageAllocator, PageRefs, ref_resident
from workers.engine.cache.config import CacheConfig
from workers.engine.cache.reuse_limits import ReuseLimits, Tokens
from workers.engine.clock import steady_time
from workers.engine.errors import RequestError

MAX_SEEN_PREFIXES = 10_000  # static prefixes that are remembered, to tell when one recurs
MAX_SEEN_SESSIONS = 100_000  # the same for sessions, to tell when one comes back
_UNITS = {FULL: "tokens", WINDOW: "sliding-window tokens", STATE: "checkpoints"}


@dataclass(frozen=True, slots=True)
class _Pin:
    tokens: int
    expires: float
    all_refs: list[PageRefs]  # so that admission does not count on these pages


@dataclass(frozen=True, slots=True)
class _Session:
    came_back: bool
    expires: float


class Retention:
    def __init__(self, allocator: PageAllocator, config: CacheConfig) -> None:
        self._allocator = allocator
        self._tree = allocator.tree
        self._config = config
        self._pins: dict[str, _Pin] = {}
        self._next_expiry = math.inf
        self._seen: OrderedDict[int, bool] = OrderedDict()
        self._sessions: OrderedDict[str, _Session] = OrderedDict()

    @property
    def pins(self) -> dict[str, int]:
        """Each pin's tokens, by name."""
        return {name: pin.tokens for name, pin in self._pins.items()}

    @property
    def all_refs(self) -> list[PageRefs]:
        return [refs for pin in self._pins.values() for refs in pin.all_refs]

    def protect_if_recurring(self, static: Prefix, *, cached: bool) -> None:
        """Protects a static prefix that was `cached`, or that was seen before and evicted."""
        fingerprint = hash((static.namespace, static.packed))
        seen = self._seen.pop(fingerprint, False)
        self._seen[fingerprint] = True
        if len(self._seen) > MAX_SEEN_PREFIXES:
            self._seen.popitem(last=False)
        if seen or cached:
            self._tree.protect(static, steady_time())

    def check_pin(self, hold: Hold, prefix: Prefix) -> None:
        self.expire()
        if hold.name not in self._pins:  # renewing a pin needs no more room
            with _as_request_error():
                self._tree.check_pin(prefix)

    def pin(self, hold: Hold, prefix: Prefix) -> None:
        now = steady_time()
        with _as_request_error():
            tokens = self._tree.pin(hold.name, prefix, now)
        if tokens:
            all_refs = ref_resident(self._allocator, self._tree.match(prefix))
            self._forget(hold.name)
            self._pins[hold.name] = _Pin(tokens, now + _lifetime(hold), list(all_refs.values()))
            self._next_expiry = min(self._next_expiry, self._pins[hold.name].expires)

    def unpin(self, name: str) -> None:
        self._tree.unpin(name)
        self._forget(name)

    def begin_turn(self, hold: Hold) -> None:
        """Notes a request of a session, and whether an earlier one came within its lifetime."""
        now, earlier = steady_time(), self._sessions.pop(hold.name, None)
        came_back = earlier is not None and now < earlier.expires
        self._sessions[hold.name] = _Session(came_back, now + _lifetime(hold))
        if len(self._sessions) > MAX_SEEN_SESSIONS:
            self._sessions.popitem(last=False)

    def hold_session(self, hold: Hold, reuse: ReuseLimits, computed: Tokens) -> None:
        """Holds nothing before the second turn: many clients name a session for one request."""
        session = self._sessions.get(hold.name)
        if session is None or not session.came_back:
            return
        most = int(self._config.session_share * self._config.device[FULL])
        prefix, now, seconds = reuse.prefix(computed[:most]), steady_time(), _lifetime(hold)
        self._tree.hold_session(f"reply:{hold.name}", prefix, now, seconds)
        if not self._config.resumes_anywhere:  # the next turn may have to resume before the reply
            self._tree.hold_session(f"prompt:{hold.name}", prefix.head(reuse.header), now, seconds)

    def close_session(self, name: str) -> None:
        self._sessions.pop(name, None)
        self._tree.close_session(f"reply:{name}")
        self._tree.close_session(f"prompt:{name}")

    def expire(self) -> None:
        now = steady_time()
        self._tree.expire(now)
        if now >= self._next_expiry:
            for name in [name for name, pin in self._pins.items() if pin.expires <= now]:
                self.unpin(name)
            self._next_expiry = min((pin.expires for pin in self._pins.values()), default=math.inf)

    def _forget(self, name: str) -> None:
        if pin := self._pins.pop(name, None):
            for refs in pin.all_refs:
                refs.release()


def _lifetime(hold: Hold) -> float:
    return math.inf if hold.seconds is None else hold.seconds


@contextmanager
def _as_request_error() -> Iterator[None]:
    try:
        yield
    except PinRefused as refusal:
        units = _UNITS.get(refusal.component, "compressed slots")
        raise RequestError(
            f"This pin needs {refusal.needed:,} more {units}; pins hold "
            f"{refusal.pinned:,} and may hold {refusal.limit:,}. Remove a pin, shorten this one, "
            "or raise kv_tokens or pinned_share.",
            status=409,
            code="pin_refused",
        ) from refusal
