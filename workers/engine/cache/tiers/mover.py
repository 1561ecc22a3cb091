"""Copy slots between tiers on one thread beside the model's, strictly in the order asked."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from ace_kernels import Pools
from radix_cache import Copy, Run, Slots, Tier
from workers.engine.cache.plan import SlotCounts
from workers.engine.cache.tiers.pace import Pace
from workers.engine.cache.tiers.rows import DeviceShelf, HostShelf, Rows, Shelf

T = TypeVar("T")

PIECE_BYTES = 8 << 20  # the most that a copy holds in between, unless one slot is larger
SECONDS_BETWEEN_WARNINGS = 60.0

log = logging.getLogger(__name__)


class Mover:
    """Jobs are numbered as they are submitted. The methods after `wait` belong inside a job."""

    def __init__(self, pools: Pools, host: SlotCounts, disk: Mapping[str, Shelf]) -> None:
        self.slot_bytes: dict[str, int] = {name: pool.slot_bytes for name, pool in pools.items()}
        self._shelves: dict[Tier, Mapping[str, Shelf]] = {
            Tier.DEVICE: {name: DeviceShelf(pool) for name, pool in pools.items()},
            Tier.HOST: {name: HostShelf(pools[name], n) for name in pools if (n := host.get(name))},
            Tier.DISK: disk,
        }
        self.tiers = [tier for tier in (Tier.HOST, Tier.DISK) if self._shelves[tier]]
        self.load_pace = {tier: Pace() for tier in self.tiers}  # in bytes
        self.last_ticket = self._done = 0
        self._progress = threading.Condition()
        self._thread = ThreadPoolExecutor(1, "mover")
        self._quiet_until = 0.0

    def submit(self, work: Callable[[], T]) -> Future[T]:
        self.last_ticket += 1
        job = self._thread.submit(work)
        # A job of its own, since whoever awaits the work may cancel it.
        self._thread.submit(self._count_done)
        return job

    def wait(self, ticket: int) -> None:
        if self._done < ticket:
            with self._progress:
                self._progress.wait_for(lambda: self._done >= ticket)

    def make(self, copies: Sequence[Copy]) -> list[Copy]:
        """Returns those that failed."""
        failed = []
        for copy in copies:
            began = time.perf_counter()
            try:
                source = Run(copy.source, copy.source_slots)
                self.copy(copy.component, source, Run(copy.target, copy.target_slots))
            except OSError as error:
                self.warn(error)
                failed.append(copy)
                continue
            if copy.target is Tier.DEVICE:
                size = len(copy.target_slots) * self.slot_bytes[copy.component]
                self.load_pace[copy.source].record(size, time.perf_counter() - began)
        return failed

    def copy(self, name: str, source: Run, target: Run) -> None:
        read, write = self._shelves[source.tier][name].read, self._shelves[target.tier][name].write
        for piece in self.pieces(name, len(source.slots)):
            write(target.slots[piece], read(source.slots[piece]))

    def read(self, name: str, runs: Sequence[Run]) -> bytes:
        return b"".join(
            np.ascontiguousarray(self._shelves[run.tier][name].read(run.slots)).data for run in runs
        )

    def write(self, name: str, slots: Slots, rows: Rows) -> None:
        self._shelves[Tier.DEVICE][name].write(slots, rows)

    def pieces(self, name: str, slots: int) -> Iterator[slice]:
        size = max(1, PIECE_BYTES // max(1, self.slot_bytes[name]))
        return (slice(start, min(start + size, slots)) for start in range(0, slots, size))

    def warn(self, error: OSError) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + SECONDS_BETWEEN_WARNINGS
            log.warning("The disk tier failed, so some prefixes will be computed again: %s", error)

    def _count_done(self) -> None:
        with self._progress:
            self._done += 1
            self._progress.notify_all()
