"""The scheduler's interface to cached KV. It hides components, tiers and other engines."""

import asyncio
import sys
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import numpy as np

from ace_kernels import PAGE_TOKENS, Chunk, Pools
from bus.topics import FLUSHES
from radix_cache import FULL, STATE, Event, Prefix, RadixTree
from workers.engine.cache.allocation import KVAllocation
from workers.engine.cache.allocator import PageAllocator
from workers.engine.cache.config import CacheConfig
from workers.engine.cache.fetcher import Fetcher
from workers.engine.cache.journal import TreeJournal
from workers.engine.cache.marks import MarkIndex
from workers.engine.cache.peers.client import PeerClient
from workers.engine.cache.peers.service import PeerService
from workers.engine.cache.retention import Retention
from workers.engine.cache.reuse_limits import ReuseLimits, Tokens, tenant_of, tokens_of
from workers.engine.cache.tables import StepSetup
from workers.engine.cache.tiers.copy_worker import CopyWorker
from workers.engine.cache.tiers.disk_tier import DiskTier
from workers.engine.clock import steady_time

__all__ = ["KVAllocation", "PrefixCache", "Tokens"]

MIN_PREFILL_TOKENS = 32  # the time of a smaller step is mostly that of reading the weights
AHEAD_PAGES = 256  # while idle, this many unused pages get their memory
SECONDS_BETWEEN_INDEXES = 30.0  # while idle, so that a crash keeps what was demoted


class PrefixCache:
    """Allocates and reuses KV for requests. Use it from the event loop's thread only."""

    def __init__(self, pools: Pools, config: CacheConfig) -> None:
        self.capacity = config.device[FULL]
        self.can_rewind = STATE not in config.device  # a recurrent state cannot forget a token
        self.on_ready: Callable[[], None] = lambda: None  # a fetch ended, or pages became free
        self.on_change: Callable[[], None] = lambda: None  # the tree changed outside a step
        lower_tiers = config.host.get(FULL, 0) + config.disk.get(FULL, 0)
        self.marks = MarkIndex(limit=self.capacity + lower_tiers)
        self.journal = TreeJournal()
        self.flushes: deque[str] = deque(maxlen=FLUSHES.max_entries)  # ids of the applied flushes
        self.tree = RadixTree(
            *config.components(),
            policy=config.eviction,
            protected_share=config.protected_share,
            pinned_share=config.pinned_share,
            session_share=config.session_share,
            on_event=self._follow,
        )
        sizes = {name: pool.slot_bytes for name, pool in pools.items()}
        self._disk_tier = (
            DiskTier(config, sizes, self.tree, self.marks, self.flushes) if config.disk else None
        )
        self.copier = CopyWorker(
            pools, config.host, self._disk_tier.storages if self._disk_tier else {}
        )
        self._allocator = PageAllocator(self.tree, config, self.copier)
        self._client = PeerClient(config)
        self.retention = Retention(self._allocator, config)
        self.fetcher = Fetcher(self._allocator, self._client, self._fetch_ended)
        self.peers = PeerService(self._allocator, config, self.fetcher, self._client, self.marks)
        self._pools = pools
        self._config = config
        self._allocations: set[KVAllocation] = set()
        self._setup = StepSetup()
        self._needs_compress = self._needs_index = False
        self._next_index = 0.0
        self._committed = 0  # pages

    # Admission

    @property
    def is_fetching(self) -> bool:
        """Whether a fetch holds pages that it will soon give up."""
        return bool(self.fetcher.running)

    def check(self, tokens: Tokens, reuse: ReuseLimits) -> None:
        """Raises RequestError for a pin that cannot fit, before its prefill evicts anything."""
        if reuse.pin:
            self.retention.check_pin(reuse.pin, self._limit_for_pin(reuse).prefix(tokens))

    def room_for(
        self, tokens: Tokens, reuse: ReuseLimits, others: Collection[KVAllocation] = ()
    ) -> int:
        """The most tokens that this request could hold beside only the pins and `others`."""
        self.retention.expire()
        all_refs = [*self.retention.all_refs, *(refs for kv in others for refs in kv.all_refs)]
        held = [refs.pages for refs in all_refs if refs.name == FULL]
        if not held:
            return self.capacity
        taken = np.unique(np.concatenate(held))
        slots = self._allocator.slots(self.tree.match(reuse.prefix(tokens)), FULL)
        shared = np.isin(slots[PAGE_TOKENS - 1 :: PAGE_TOKENS] // PAGE_TOKENS, taken)
        return self.capacity - (len(taken) - int(shared.sum())) * PAGE_TOKENS

    def fits_beside(
        self, tokens: Tokens, reuse: ReuseLimits, others: Collection[KVAllocation]
    ) -> bool:
        """Whether the request would be admitted if only `others` ran, with a spare page each."""
        return len(tokens) + len(others) * PAGE_TOKENS <= self.room_for(tokens, reuse, others)

    def reusable(self, tokens: Tokens, reuse: ReuseLimits) -> int:
        """How many of these tokens the device has. Changes nothing."""
        return self.tree.match(reuse.prefix(tokens[:-1])).length

    def has_whole(self, tokens: Tokens, reuse: ReuseLimits) -> bool:
        return self.tree.match(reuse.prefix(tokens)).length == len(tokens)

    def allocate(
        self, tokens: Tokens, reuse: ReuseLimits, *, spare_pages: int, whole: bool = False
    ) -> KVAllocation | None:
        """Locks the cached prefix and allocates pages for the rest, or else changes nothing.

        The last token is left to compute, for its logits, unless `whole` is set.
        """
        self.retention.expire()
        if not all(each.attached or each.fetching for each in self._allocations):
            return None  # an earlier request has fetched its prefix, and gets room first
        reuse = self._limit_for_pin(reuse)
        prefix = reuse.prefix(tokens if whole else tokens[:-1])
        kv = KVAllocation(self._allocator, self._config, reuse, prefix, len(tokens))
        if not self._proceed(kv, spare_pages):
            return None
        self._allocations.add(kv)
        return kv

    def ready(self, kv: KVAllocation) -> bool:
        """Whether the allocation's fetches are over, so that its `length` is final."""
        waiting = not (kv.attached or kv.fetching or self._proceed(kv, spare_pages=0))
        if waiting and self._nothing_to_wait_for():
            kv.attach_prefix(kv.prefix)  # pins took its room, so `grow` will fail
        return kv.attached

    def fork(self, kv: KVAllocation, length: int) -> KVAllocation | None:
        """An allocation that shares the first `length` tokens, or None if there is no room."""
        reuse = replace(kv.reuse, pin=None, session=None, request_id="")
        fork = KVAllocation(self._allocator, self._config, reuse, kv.prefix, length)
        if not fork.fork_from(kv, length):
            fork.release()
            return None
        self._allocations.add(fork)
        return fork

    # A step

    def chunk(self, kv: KVAllocation, tokens: Tokens, start: int, logits: int) -> Chunk:
        return kv.chunk(tokens, start, logits, self._setup)

    def take_copies(self) -> Callable[[], None]:
        """Returns the page copies and waits that the model's thread runs before the next step."""
        setup, self._setup = self._setup, StepSetup()

        def prepare() -> None:
            self.copier.wait(setup.fence)
            for name, source, target in setup.copies:
                self._pools[name].copy_page(source, target)

        return prepare

    def record_step(self, tokens: int, seconds: float) -> None:
        if tokens >= MIN_PREFILL_TOKENS:
            self.fetcher.prefill_rate.record(tokens, seconds)

    def continuation(self, kv: KVAllocation, tokens: Tokens, limit: int) -> Tokens:
        """The tokens that follow these in the tree, as far as the request may reuse them."""
        reuse = kv.reuse
        limit = min(limit, reuse.limit - len(tokens))
        if limit <= 0:
            return tokens[:0]
        return tokens_of(self.tree.continuation(reuse.prefix(tokens), limit))

    # After a prompt or a reply

    def store(self, kv: KVAllocation, computed: Tokens, *, last: bool = False) -> None:
        """Makes the computed tokens reusable by later requests."""
        kv.store(computed, last=last)
        self.marks.hold(kv.reuse.marks, kv.lease.node)

    def prompt_done(self, kv: KVAllocation, prompt: Tokens) -> None:
        """Store, protect and pin. Raises RequestError if the pin is refused."""
        self.store(kv, prompt)
        reuse = kv.reuse
        if reuse.protect:
            static = Prefix(prompt[: reuse.protect], reuse.namespace)
            self.retention.protect_if_recurring(static, cached=kv.length >= reuse.protect)
        if reuse.pin:
            self.retention.pin(reuse.pin, reuse.prefix(prompt))

    def finish(self, kv: KVAllocation, computed: Tokens) -> None:
        if kv.attached:
            self.store(kv, computed, last=True)
            if kv.reuse.session:
                self.retention.hold_session(kv.reuse.session, kv.reuse, computed)
        self.release(kv)

    def release(self, kv: KVAllocation) -> None:
        self._allocations.remove(kv)
        if kv.attached and kv.lease.length and kv.reuse.request_id:
            self.journal.ended(kv.reuse.request_id, kv.lease.node.node_id)
        kv.release()

    def pinned_tokens(self, name: str) -> int:
        return self.retention.pins.get(name, 0)

    # Outside requests

    async def export(self, body: bytes) -> bytes:
        """Answer another engine's call."""
        answer = await self.peers.answer(body)
        self.on_change()
        return answer

    def flush(self, tenant: str | None) -> None:
        """Empty every tier, but for pins and what requests are using."""
        self.retention.expire()
        namespaces = {node.namespace for node in self.tree.nodes()}
        chosen = {name for name in namespaces if tenant in (None, tenant_of(name))}
        self._allocator.reclaim(self.tree.flush(steady_time(), chosen))
        self._next_index = 0.0  # save now, or a crash would restore the flushed prefixes
        self._save_index()

    def idle(self) -> None:
        self.retention.expire()
        if self._allocator.finish_transfers() and self._needs_compress:
            self.tree.compress()
            self._needs_compress = False
            self.on_change()
        self._save_index()
        self._commit_ahead()

    async def close(self, seconds: float) -> None:
        """Saves recent prefixes to the disk tier, if there is one, within about `seconds`."""
        began = time.monotonic()
        await self.fetcher.close()
        await self._client.close()
        await asyncio.wrap_future(self.copier.submit(lambda: None))
        self._allocator.finish_transfers(wait=True)
        if disk_tier := self._disk_tier:
            self._disk_tier = None
            await disk_tier.close(self.copier, seconds - (time.monotonic() - began))

    def audit(self) -> None:
        """Raises AuditError unless every slot and page is accounted for exactly once."""
        allocated = [refs for kv in self._allocations for refs in kv.all_refs]
        self._allocator.audit([*allocated, *self.fetcher.all_refs, *self.retention.all_refs])

    def _limit_for_pin(self, reuse: ReuseLimits) -> ReuseLimits:
        """A pin must end at a checkpoint that other prompts can resume from."""
        if reuse.pin and not self._config.resumes_anywhere:
            return replace(reuse, limit=min(reuse.limit, reuse.header))
        return reuse

    def _proceed(self, kv: KVAllocation, spare_pages: int) -> bool:
        """Starts the allocation's next fetch, or else attaches it. False if there is no room."""
        prefix = kv.prefix
        match = self.tree.match(prefix)
        if not kv.fits(match, spare_pages):
            # If nothing else uses pages, the prefix spans too many of them: compute it afresh.
            cold = prefix.head(0)
            if self._nothing_to_wait_for() and kv.fits(self.tree.match(cold), spare_pages=0):
                kv.attach_prefix(cold)
        elif fetch := self._next_fetch(kv, match.length):
            kv.fetching = True
            fetch.add_done_callback(lambda _: self._resume(kv))
        else:
            kv.attach_prefix(prefix)
        return kv.attached or kv.fetching

    def _next_fetch(self, kv: KVAllocation, have: int) -> asyncio.Task[None] | None:
        reuse, prefix, fetcher = kv.reuse, kv.prefix, self.fetcher
        if have == len(prefix):
            return None
        fetch = fetcher.running_fetch(prefix, have) or fetcher.load(prefix, have)
        if fetch is None and reuse.pull_from and not kv.pulled:
            kv.pulled = True
            return fetcher.pull(prefix, reuse.pull_from, force=reuse.max_cached < sys.maxsize)
        return fetch

    def _resume(self, kv: KVAllocation) -> None:
        """Continues right after a fetch, before anything can evict what was fetched."""
        kv.fetching = False
        if kv in self._allocations:
            self._proceed(kv, spare_pages=0)

    def _fetch_ended(self) -> None:
        self.on_change()
        self.on_ready()

    def _nothing_to_wait_for(self) -> bool:
        return not (self.is_fetching or any(kv.attached for kv in self._allocations))

    def _follow(self, event: Event) -> None:
        self.journal.record(event)
        self.marks.follow(event)
        self._needs_compress = self._needs_index = True

    def _commit_ahead(self) -> None:
        """Spares the next prompt the page faults of a pool that has not been filled yet."""
        pool = self._allocator.page_pools[FULL]
        first, end = max(self._committed, pool.touched), min(pool.touched + AHEAD_PAGES, pool.size)
        if first < end - AHEAD_PAGES // 8:
            self._committed = end
            self.copier.submit(partial(self._pools[FULL].commit, slice(first, end)))

    def _save_index(self) -> None:
        due = self._needs_index and time.monotonic() >= self._next_index
        if self._disk_tier and due and self._allocator.finish_transfers():
            self._disk_tier.save_index(self.copier)
            self._needs_index, self._next_index = False, time.monotonic() + SECONDS_BETWEEN_INDEXES
