"""Serve prefixes to other engines, and hand them the recently used ones at shutdown."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from radix_cache import FULL, Node, Prefix, Run, Tier
from workers.engine.cache.allocator import PageAllocator
from workers.engine.cache.config import CacheConfig
from workers.engine.cache.fetcher import Fetcher
from workers.engine.cache.marks import MarkIndex
from workers.engine.cache.peers.client import PeerClient, PeerError
from workers.engine.cache.peers.messages import Handover, Message, Read
from workers.engine.cache.tiers.copy_worker import PIECE_BYTES
from workers.engine.clock import steady_time
from workers.engine.errors import RequestError

RECENT_SECONDS = 600  # a prefix that was last used longer ago is not handed over
MAX_HANDED_OVER = 1024
BUSY_SECONDS = 30  # an engine that was used this recently waits for pulls when it stops
QUIET_SECONDS = 3  # that wait ends after this long without a pull

log = logging.getLogger(__name__)


class PeerService:
    def __init__(
        self,
        allocator: PageAllocator,
        config: CacheConfig,
        fetcher: Fetcher,
        client: PeerClient,
        marks: MarkIndex,
    ) -> None:
        self._allocator = allocator
        self._tree = allocator.tree
        self._config = config
        self._fetcher = fetcher
        self._client = client
        self._marks = marks
        self._stopping = False
        self._last_asked = 0.0

    async def answer(self, body: bytes) -> bytes:
        try:
            message: Message = msgspec.msgpack.decode(body, type=Message)
            prefix = Prefix(message.key, message.namespace)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"This is no message about a prefix: {error}.") from error
        if message.identity != self._config.identity:
            raise RequestError("This engine has other weights, precision or kernels.", status=409)
        if isinstance(message, Handover):
            return msgspec.msgpack.encode(await self._accept_handover(message, prefix))
        self._last_asked = time.monotonic()
        if isinstance(message, Read):
            return await self._read(message, prefix)
        return msgspec.msgpack.encode(self._tree.match(prefix, Tier.DISK).length)

    async def hand_over_prefixes(self, url: str, siblings: Sequence[str], seconds: float) -> None:
        """Hands recent prefixes to `siblings`, then waits while requests may still pull."""
        self._stopping, began, now = True, time.monotonic(), steady_time()
        recent = [node for node in self._tree.nodes() if now - node.last_accessed < RECENT_SECONDS]
        if not (recent and siblings):
            return
        # Where a prefix is usable only at its checkpoints, those on the way must move too.
        ends = [node for node in recent if not (node.children and self._config.resumes_anywhere)]
        ends.sort(key=lambda node: (-node.last_accessed, node.depth))
        queue = ends[:MAX_HANDED_OVER][::-1]
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.gather(*(self._hand_over(url, each, queue) for each in siblings))
                if any(now - node.last_accessed < BUSY_SECONDS for node in recent):
                    await self._until_quiet(began)

    async def _read(self, message: Read, prefix: Prefix) -> bytes:
        name, copier = message.component, self._allocator.copier
        match, component = self._tree.match(prefix, Tier.DISK), self._allocator.components.get(name)
        if match.length < len(prefix):
            raise RequestError("This prefix is no longer here; compute it.", status=409)
        if component is None:
            raise RequestError(f"This engine has no {name!r} component.")
        first, count = component.start(match.length), message.stop - message.start
        end = match.length // component.elements_per_slot
        if not first <= message.start < message.stop <= end:
            raise RequestError(f"Its {name} slots run from {first} to {end}.")
        if count > 1 and count * copier.slot_bytes[name] > PIECE_BYTES:
            raise RequestError(f"Ask for one slot, or for at most {PIECE_BYTES:,} bytes at a time.")
        runs = _cut(self._tree.locate(match, name), message.start - first, count)
        # Nothing needs a lock: later copies queue behind this job, and steps wait at its fence.
        job = copier.submit(lambda: copier.read(name, runs))
        for run in runs:
            if run.tier is Tier.DEVICE:
                self._allocator.fence(name, run.slots)
        try:
            return await asyncio.wrap_future(job)
        except OSError as error:
            copier.warn(error)
            raise RequestError("This prefix is damaged here; compute it.", status=409) from error

    async def _accept_handover(self, message: Handover, prefix: Prefix) -> bool:
        if self._stopping or not self._has_room_for(prefix, message.idle_seconds):
            return False
        await asyncio.wait([self._fetcher.pull(prefix, message.source, force=True)])
        match = self._tree.match(prefix, Tier.DISK)
        self._marks.hold(tuple(m for m in message.marks if m[1] <= match.length), match.node)
        return True

    def _has_room_for(self, prefix: Prefix, idle_seconds: float) -> bool:
        """Whether the prefix would first evict only what is older, or what can be demoted."""
        pool, oldest = self._allocator.page_pools[FULL], self._tree.pool().oldest()
        missing = len(prefix) - self._tree.match(prefix).length
        if self._allocator.copier.tiers or missing <= pool.free * pool.page_slots:
            return True
        return oldest is not None and oldest.node.last_accessed < steady_time() - idle_seconds

    async def _hand_over(self, url: str, sibling: str, queue: list[Node]) -> None:
        try:
            while queue:
                end = queue.pop()
                key = b"".join(reversed([node.edge for node in end.upward()]))
                marks, idle = self._marks.along(end), steady_time() - end.last_accessed
                prefix = Prefix(key, end.namespace)
                if not await self._client.hand_over(sibling, prefix, url, marks, idle):
                    return
        except PeerError as error:
            log.info("Could not hand prefixes to %s: %s", sibling, error)

    async def _until_quiet(self, since: float) -> None:
        while (left := max(since, self._last_asked) + QUIET_SECONDS - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(left)


def _cut(runs: Sequence[Run], skip: int, count: int) -> list[Run]:
    kept = []
    for run in runs:
        if len(slots := run.slots[skip : skip + count]):
            kept.append(Run(run.tier, slots))
        skip, count = max(0, skip - len(run.slots)), count - len(slots)
    return kept
