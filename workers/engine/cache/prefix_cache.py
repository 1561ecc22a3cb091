"""The engine's one door to cached KV. The scheduler knows no component, tier or other engine."""

import asyncio
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ace_kernels import PAGE_TOKENS, Chunk, Pools
from bus.topics import FLUSHES
from radix_cache import FULL, STATE, Event, Prefix, RadixTree
from workers.engine.cache.claim import Claim
from workers.engine.cache.device import Device
from workers.engine.cache.fetcher import Fetcher
from workers.engine.cache.journal import TreeJournal
from workers.engine.cache.marks import MarkLedger
from workers.engine.cache.peers.client import PeerClient
from workers.engine.cache.peers.exchange import Exchange
from workers.engine.cache.plan import Plan
from workers.engine.cache.retention import Retention
from workers.engine.cache.scope import Scope, Tokens, tenant_of, tokens_of
from workers.engine.cache.tables import Preparation
from workers.engine.cache.tiers.archive import Archive
from workers.engine.cache.tiers.mover import Mover

__all__ = ["Claim", "PrefixCache", "Tokens"]

LEAST_PREFILL_TOKENS = 32  # the time of a smaller step is mostly that of reading the weights
SECONDS_BETWEEN_INDEXES = 30.0  # while idle, so that a crash keeps what was demoted


class PrefixCache:
    """Call it from the event loop's thread only."""

    def __init__(self, pools: Pools, plan: Plan) -> None:
        self.capacity = plan.device[FULL]
        self.can_rewind = STATE not in plan.device  # a recurrent state cannot forget a token
        self.on_ready: Callable[[], None] = lambda: None  # a claim may be ready, or room free
        self.on_change: Callable[[], None] = lambda: None  # the tree changed, and not for a step
        lower_tiers = plan.host.get(FULL, 0) + plan.disk.get(FULL, 0)
        self.marks = MarkLedger(limit=self.capacity + lower_tiers)
        self.journal = TreeJournal()
        self.flushes: deque[str] = deque(maxlen=FLUSHES.max_entries)  # the ids of those obeyed
        self.tree = RadixTree(
            *plan.components(),
            policy=plan.eviction,
            protected_share=plan.protected_share,
            pinned_share=plan.pinned_share,
            on_event=self._follow,
        )
        sizes = {name: pool.slot_bytes for name, pool in pools.items()}
        self._archive = (
            Archive(plan, sizes, self.tree, self.marks, self.flushes) if plan.disk else None
        )
        self.mover = Mover(pools, plan.host, self._archive.shelves if self._archive else {})
        self._device = Device(self.tree, plan, self.mover)
        self._client = PeerClient(plan)
        self.retention = Retention(self._device, plan)
        self.fetcher = Fetcher(self._device, self._client, self._fetch_ended)
        self.exchange = Exchange(self._device, plan, self.fetcher, self._client, self.marks)
        self._pools = pools
        self._plan = plan
        self._claims: set[Claim] = set()
        self._preparation = Preparation()
        self._untidy = self._unindexed = False
        self._next_index = 0.0

    # Admission

    @property
    def moving(self) -> bool:
        """Whether a fetch holds pages that it will soon give up."""
        return bool(self.fetcher.running)

    def check(self, tokens: Tokens, scope: Scope) -> None:
        """Raises RequestError for a pin that cannot fit, before its prefill evicts anything."""
        if scope.pin:
            self.retention.check_pin(scope.pin, self._kept(scope).prefix(tokens))

    def room_for(self, tokens: Tokens, scope: Scope) -> int:
        """The most tokens that this request could hold beside the pins, were it alone."""
        self.retention.expire()
        held = [holding.pages for holding in self.retention.holdings if holding.name == FULL]
        if not held:
            return self.capacity
        pinned = np.unique(np.concatenate(held))
        slots = self._device.slots(self.tree.match(scope.prefix(tokens)), FULL)
        shared = np.isin(slots[PAGE_TOKENS - 1 :: PAGE_TOKENS] // PAGE_TOKENS, pinned)
        return self.capacity - (len(pinned) - int(shared.sum())) * PAGE_TOKENS

    def reusable(self, tokens: Tokens, scope: Scope) -> int:
        """How many of these tokens the device has. Changes nothing."""
        return self.tree.match(scope.prefix(tokens[:-1])).length

    def has_whole(self, tokens: Tokens, scope: Scope) -> bool:
        return self.tree.match(scope.prefix(tokens)).length == len(tokens)

    def claim(
        self, tokens: Tokens, scope: Scope, *, spare_pages: int, whole: bool = False
    ) -> Claim | None:
        """Take the cached prefix and room for the rest, or else change nothing.

        The last token is left to compute, for its logits, unless the `whole` may be reused.
        """
        self.retention.expire()
        if not all(each.seated or each.fetching for each in self._claims):
            return None  # one that was admitted earlier has its prefix now, and waits for room
        scope = self._kept(scope)
        prefix = scope.prefix(tokens if whole else tokens[:-1])
        claim = Claim(self._device, self._plan, scope, prefix, len(tokens))
        if not self._proceed(claim, spare_pages):
            return None
        self._claims.add(claim)
        return claim

    def ready(self, claim: Claim) -> bool:
        """Whether the claim's fetches are over, and so `claim.length` is final."""
        waiting = not (claim.seated or claim.fetching or self._proceed(claim, spare_pages=0))
        if waiting and self._nothing_to_wait_for():
            claim.seat(claim.prefix)  # pins have taken its room since: `grow` will say so
        return claim.seated

    def fork(self, claim: Claim, length: int) -> Claim | None:
        """Another claim on the same `length` computed tokens, or None if there is no room."""
        scope = replace(claim.scope, pin=None, session=None, request_id="")
        twin = Claim(self._device, self._plan, scope, claim.prefix, length)
        if not twin.seat_beside(claim, length):
            twin.vacate()
            return None
        self._claims.add(twin)
        return twin

    # A step

    def grow(self, claim: Claim, length: int) -> bool:
        """Make room for `length` tokens, evicting if need be. False if too much is held."""
        return claim.grow(length)

    def branch_at(self, claim: Claim, depth: int) -> None:
        """Another request shares `depth` tokens with this one: make them usable."""
        claim.branch_at(depth)

    def stop_at(self, claim: Claim, start: int) -> int:
        """The position that a chunk from `start` must not pass."""
        return claim.stop_at(start)

    def chunk(self, claim: Claim, tokens: Tokens, start: int, logits: int) -> Chunk:
        return claim.chunk(tokens, start, logits, self._preparation)

    def take_copies(self) -> Callable[[], None]:
        """What the model's thread must call before it runs the chunks made since the last."""
        preparation, self._preparation = self._preparation, Preparation()

        def prepare() -> None:
            self.mover.wait(preparation.fence)
            for name, source, target in preparation.copies:
                self._pools[name].copy_page(source, target)

        return prepare

    def advance(self, claim: Claim, computed: Tokens) -> None:
        """A chunk was computed: store the checkpoints that it reached, and slide the window."""
        claim.advance(computed)

    def step_took(self, tokens: int, seconds: float) -> None:
        if tokens >= LEAST_PREFILL_TOKENS:
            self.fetcher.prefill_pace.record(tokens, seconds)

    def continuation(self, claim: Claim, tokens: Tokens, most: int) -> Tokens:
        """What followed these tokens before, if the request may reuse that far."""
        scope = claim.scope
        if (most := min(most, scope.limit - len(tokens))) <= 0:
            return tokens[:0]
        return tokens_of(self.tree.continuation(scope.prefix(tokens), most))

    # What a request leaves behind

    def store(self, claim: Claim, computed: Tokens, *, last: bool = False) -> None:
        """Offer the computed tokens to later requests."""
        claim.store(computed, last=last)
        self.marks.hold(claim.scope.marks, claim.lease.node)

    def prompt_done(self, claim: Claim, prompt: Tokens) -> None:
        """Store, protect and pin. Raises RequestError if the pin is refused."""
        self.store(claim, prompt)
        if (scope := claim.scope).protect:
            static = Prefix(prompt[: scope.protect], scope.namespace)
            self.retention.protect_if_recurring(static, cached=claim.length >= scope.protect)
        if scope.pin:
            self.retention.pin(scope.pin, scope.prefix(prompt))

    def finish(self, claim: Claim, computed: Tokens) -> None:
        if claim.seated:
            self.store(claim, computed, last=True)
            if claim.scope.session:
                self.retention.hold_session(claim.scope.session, claim.scope, computed)
        self.release(claim)

    def release(self, claim: Claim) -> None:
        self._claims.remove(claim)
        if claim.seated and claim.lease.length and claim.scope.request_id:
            self.journal.ended(claim.scope.request_id, claim.lease.node.node_id)
        claim.vacate()

    def pinned_tokens(self, name: str) -> int:
        return self.retention.pins.get(name, 0)

    # Apart from requests

    async def export(self, body: bytes) -> bytes:
        """Answer another engine's call."""
        answer = await self.exchange.answer(body)
        self.on_change()
        return answer

    def flush(self, tenant: str | None) -> None:
        """Empty every tier, but for pins and what requests are using."""
        self.retention.expire()
        namespaces = {node.namespace for node in self.tree.nodes()}
        chosen = {name for name in namespaces if tenant in (None, tenant_of(name))}
        self._device.reclaim(self.tree.flush(time.time(), chosen))
        self._next_index = 0.0  # or a crash would bring it back
        self._save_index()

    def idle(self) -> None:
        self.retention.expire()
        if self._device.settle() and self._untidy:
            self.tree.compress()
            self._untidy = False
            self.on_change()
        self._save_index()

    async def close(self, seconds: float) -> None:
        """Save what is hot to the disk tier, if there is one, within about that time."""
        began = time.monotonic()
        await self.fetcher.close()
        await self._client.close()
        await asyncio.wrap_future(self.mover.submit(lambda: None))
        self._device.settle(wait=True)
        if archive := self._archive:
            self._archive = None
            await archive.close(self.mover, seconds - (time.monotonic() - began))

    def audit(self) -> None:
        """Raises AuditError unless every slot and page is accounted for exactly once."""
        claimed = [holding for claim in self._claims for holding in claim.holdings]
        self._device.audit([*claimed, *self.fetcher.holdings, *self.retention.holdings])

    def _kept(self, scope: Scope) -> Scope:
        """A pin must end at a checkpoint that other prompts can resume from."""
        if scope.pin and not self._plan.resumes_anywhere:
            return replace(scope, limit=min(scope.limit, scope.header))
        return scope

    def _proceed(self, claim: Claim, spare_pages: int) -> bool:
        """Begin the claim's next fetch, or else seat it. False if there is no room."""
        prefix = claim.prefix
        if not claim.fits(match := self.tree.match(prefix), spare_pages):
            # With nothing to wait for, the prefix lies scattered over too many pages.
            cold = prefix.head(0)
            if self._nothing_to_wait_for() and claim.fits(self.tree.match(cold), spare_pages=0):
                claim.seat(cold)
        elif fetch := self._next_fetch(claim, match.length):
            claim.fetching = True
            fetch.add_done_callback(lambda _: self._resume(claim))
        else:
            claim.seat(prefix)
        return claim.seated or claim.fetching

    def _next_fetch(self, claim: Claim, have: int) -> asyncio.Task[None] | None:
        scope, prefix, fetcher = claim.scope, claim.prefix, self.fetcher
        if have == len(prefix):
            return None
        fetch = fetcher.under_way(prefix, have) or fetcher.load(prefix, have)
        if fetch is None and scope.pull_from and not claim.pulled:
            claim.pulled = True
            return fetcher.pull(prefix, scope.pull_from, insist=scope.most_cached < sys.maxsize)
        return fetch

    def _resume(self, claim: Claim) -> None:
        """At once, before anything can evict what was fetched."""
        claim.fetching = False
        if claim in self._claims:
            self._proceed(claim, spare_pages=0)

    def _fetch_ended(self) -> None:
        self.on_change()
        self.on_ready()

    def _nothing_to_wait_for(self) -> bool:
        return not (self.moving or any(claim.seated for claim in self._claims))

    def _follow(self, event: Event) -> None:
        self.journal.record(event)
        self.marks.follow(event)
        self._untidy = self._unindexed = True

    def _save_index(self) -> None:
        due = self._unindexed and time.monotonic() >= self._next_index
        if self._archive and due and self._device.settle():
            self._archive.save_index(self.mover)
            self._unindexed, self._next_index = False, time.monotonic() + SECONDS_BETWEEN_INDEXES
