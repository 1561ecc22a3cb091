"""The engine's one door to cached KV: the tree, the pages under it, and the marks beside it.

The tree keeps a slot per token, but attention reads whole pages. So a request that continues a
prefix in the middle of a page gets a copy of that page. It follows that the page of a path's
deepest token in each logical page holds all of that path's tokens there. When nobody else has a
use for the rest of the page, as between two turns of a conversation, the request writes on in it.
"""

import sys
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kernels import PAGE_TOKENS, Chunk, Pools
from radix_cache import FULL, Evict, Freed, Insert, Lease, Prefix, RadixTree, Slots
from workers.engine.cache.journal import TreeJournal
from workers.engine.cache.marks import MarkLedger
from workers.engine.cache.pages import PageLedger, Pages, pages_for, pages_of
from workers.engine.cache.plan import Plan
from workers.engine.cache.scope import Scope, tenant_of

Tokens = NDArray[np.int32]

MOST_SIGHTED = 10_000  # static prefixes that are remembered, to tell when one recurs


@dataclass(eq=False, slots=True)
class Claim:
    """All that one running request holds."""

    scope: Scope
    lease: Lease  # on those of its tokens that are in the tree
    table: Pages  # position p lives in table[p // PAGE_TOKENS]
    held: Pages  # the table's pages, and any others that the lease keeps from being freed
    length: int  # tokens that need no computing


class PrefixCache:
    def __init__(self, pools: Pools, plan: Plan) -> None:
        self.capacity = plan.device[FULL]
        self.can_rewind = True
        self.moving = False
        self.on_ready: Callable[[], None] = lambda: None
        self._pools = pools
        self.marks = MarkLedger(limit=self.capacity)
        self.journal = TreeJournal()
        self.tree = RadixTree(
            *plan.components(), policy=plan.eviction, on_event=self.journal.record
        )
        self._pages = PageLedger(self.capacity // PAGE_TOKENS)
        self._claims: set[Claim] = set()
        self._copies: list[tuple[int, int]] = []
        self._sighted: OrderedDict[int, bool] = OrderedDict()

    def reusable(self, tokens: Tokens, scope: Scope) -> int:
        """How many of these tokens need no computing. Changes nothing."""
        return self.tree.match(_reusable_prefix(tokens, scope)).length

    def claim(
        self, tokens: Tokens, scope: Scope, *, spare_pages: int, whole: bool = False
    ) -> Claim | None:
        """Lock the cached prefix and take pages for the rest, or else change nothing.

        The caller must make `take_copies` before the model reads the claim's pages.
        """
        prefix = _reusable_prefix(tokens, scope)
        if not self._fits(len(tokens), self._matched_slots(prefix), spare_pages):
            if self._claims:
                return None
            # Nothing to wait for: the prefix is scattered over more pages than can be spared.
            prefix = prefix.head(0)

        lease = self.tree.acquire(prefix, time.time())
        slots = self.tree.slots(lease)
        table = _page_table(slots)
        shares_last_page = self._shares_last_page(slots)
        claim = Claim(
            scope, lease, table[:-1] if shares_last_page else table, pages_of(slots), lease.length
        )
        self._claims.add(claim)
        self._pages.hold(claim.held)
        self._add_pages(claim, pages_for(len(tokens)) - len(claim.table))
        if shares_last_page:
            self._copies.append((int(table[-1]), int(claim.table[len(table) - 1])))
        return claim

    def take_copies(self) -> Callable[[], None]:
        copies, self._copies = self._copies, []

        def make() -> None:
            for source, target in copies:
                self._pools[FULL].copy_page(source, target)

        return make

    def ready(self, claim: Claim) -> bool:
        return True

    def stop_at(self, claim: Claim, start: int) -> int:
        return sys.maxsize

    def chunk(self, claim: Claim, tokens: Tokens, start: int, logits: int) -> Chunk:
        return Chunk(tokens, start, claim.table, logits)

    def advance(self, claim: Claim, computed: Tokens) -> None:
        pass

    def prompt_done(self, claim: Claim, prompt: Tokens) -> None:
        recurs = self.sight_static_prefix(claim, prompt)
        self.store(claim, prompt)
        if recurs:
            self.protect(prompt, claim.scope)

    def finish(self, claim: Claim, computed: Tokens) -> None:
        self.store(claim, computed)
        self.release(claim)

    def continuation(self, claim: Claim, tokens: Tokens, most: int) -> Tokens:
        return tokens[:0]

    def pinned_tokens(self, name: str) -> int:
        return 0

    def step_took(self, tokens: int, seconds: float) -> None:
        pass

    def fork(self, claim: Claim, length: int) -> Claim | None:
        return None

    def branch_at(self, claim: Claim, depth: int) -> None:
        pass

    async def linger(self, seconds: float) -> None:
        pass

    def idle(self) -> None:
        pass

    async def export(self, body: bytes) -> bytes:
        return b""

    async def close(self, seconds: float = 20) -> None:
        pass

    def grow(self, claim: Claim, length: int) -> bool:
        """Make room for `length` tokens, evicting if need be. False if requests hold it all."""
        if (missing := pages_for(length) - len(claim.table)) > 0:
            if missing > self._pages.unheld(besides=claim.held):
                return False
            self._add_pages(claim, missing)
        return True

    def sight_static_prefix(self, claim: Claim, tokens: Tokens) -> bool:
        """Note a new request's static prefix. True if it recurs, even if it was evicted since."""
        scope = claim.scope
        if not scope.protect:
            return False
        fingerprint = hash((scope.namespace, tokens[: scope.protect].tobytes()))
        seen = self._sighted.pop(fingerprint, False)
        self._sighted[fingerprint] = True
        if len(self._sighted) > MOST_SIGHTED:
            self._sighted.popitem(last=False)
        return seen or claim.length >= scope.protect

    def protect(self, tokens: Tokens, scope: Scope) -> None:
        self.tree.protect(Prefix(tokens[: scope.protect], scope.namespace), time.time())

    def store(self, claim: Claim, computed: Tokens) -> None:
        """Offer the tokens whose KV the claim's pages hold to later requests."""
        scope, lease = claim.scope, claim.lease
        prefix = Prefix(computed[: scope.limit], scope.namespace)
        if len(prefix) > lease.length:
            index, offset = np.divmod(np.arange(lease.length, len(prefix)), PAGE_TOKENS)
            mine = claim.table[index] * PAGE_TOKENS + offset
            self.tree.insert(Insert(prefix, {FULL: mine}, time.time(), lease=lease))
            self._adopt_path(claim)
        if lease.length:
            self.marks.hold(tenant_of(scope.namespace), scope.marks, self.tree.slots(lease))

    def release(self, claim: Claim) -> None:
        self._claims.remove(claim)
        if claim.scope.request_id and claim.lease.length:
            self.journal.ended(claim.scope.request_id, claim.lease.node.node_id)
        self.tree.release(claim.lease, time.time())
        self._pages.let_go(claim.held)

    def flush(self, tenant: str | None) -> None:
        namespaces = {node.namespace for node in self.tree.nodes()}
        chosen = {name for name in namespaces if tenant in (None, tenant_of(name))}
        self._reclaim(self.tree.flush(time.time(), chosen))

    def audit(self) -> None:
        """Raises AuditError unless every slot and page is accounted for exactly once."""
        outside_the_tree = self._pages.audit([claim.held for claim in self._claims])
        self.tree.audit(free={FULL: outside_the_tree})

    def _matched_slots(self, prefix: Prefix) -> Slots:
        """The slots that `acquire` would lock, read without counting a hit."""
        match = self.tree.match(prefix)
        runs = [node.value for node in match.node.upward() if node.value is not None]
        return np.concatenate([np.empty(0, np.int64), *reversed(runs)])[: match.length]

    def _fits(self, length: int, reused: Slots, spare_pages: int) -> bool:
        needed = pages_for(length) - pages_for(len(reused)) + self._shares_last_page(reused)
        return needed + spare_pages <= self._pages.unheld(besides=pages_of(reused))

    def _shares_last_page(self, slots: Slots) -> bool:
        return len(slots) % PAGE_TOKENS > 0 and not self._pages.is_open_after(int(slots[-1]))

    def _add_pages(self, claim: Claim, count: int) -> None:
        while (missing := count - self._pages.free) > 0:
            freed = self.tree.evict(Evict(missing * PAGE_TOKENS, time.time())).freed
            assert len(freed[FULL]), "A page that no request holds can always be evicted."
            self._reclaim(freed)
        pages = self._pages.take(count)
        claim.table = np.concatenate([claim.table, pages])
        claim.held = np.concatenate([claim.held, pages])

    def _reclaim(self, freed: Freed) -> None:
        slots = freed[FULL]
        self._pages.disown(slots)
        self.marks.lose(slots)

    def _adopt_path(self, claim: Claim) -> None:
        """Read the tree's pages from now on, which frees any that the claim computed twice."""
        slots = self.tree.slots(claim.lease)
        self._pages.own(slots)
        full = len(slots) // PAGE_TOKENS
        claim.table = np.concatenate([_page_table(slots)[:full], claim.table[full:]])
        before, claim.held = claim.held, np.union1d(pages_of(slots), claim.table)
        self._pages.hold(claim.held)
        self._pages.let_go(before)


def _reusable_prefix(tokens: Tokens, scope: Scope) -> Prefix:
    """The last token is always computed, for its logits."""
    return Prefix(tokens[: min(scope.limit, len(tokens) - 1)], scope.namespace)


def _page_table(slots: Slots) -> Pages:
    """For each logical page of a path, the page of its deepest token there."""
    ends = np.arange(PAGE_TOKENS, len(slots) + PAGE_TOKENS, PAGE_TOKENS)
    return np.asarray(slots[np.minimum(ends, len(slots)) - 1] // PAGE_TOKENS, np.int32)
