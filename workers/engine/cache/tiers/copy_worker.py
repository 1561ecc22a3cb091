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
from workers.engine.cache.config import SlotCounts
from workers.engine.cache.tiers.storage import DeviceStorage, HostStorage, Rows, Storage
from workers.engine.cache.tiers.throughput import ThroughputEstimate

T = TypeVar("T")

PIECE_BYTES = 8 << 20  # the size of a copy's buffer, unless one slot is larger
SECONDS_BETWEEN_WARNINGS = 60.0

log = logging.getLogger(__name__)


class CopyWorker:
    """Runs numbered copy jobs. Call the methods below `wait` only from inside a job."""

    def __init__(self, pools: Pools, host: SlotCounts, disk: Mapping[str, Storage]) -> None:
        self.slot_bytes: dict[str, int] = {name: pool.slot_bytes for name, pool in pools.items()}
        self._storages: dict[Tier, Mapping[str, Storage]] = {
            Tier.DEVICE: {name: DeviceStorage(pool) for name, pool in pools.items()},
            Tier.HOST: {
                name: HostStorage(pools[name], n) for name in pools if (n := host.get(name))
            },
            Tier.DISK: disk,
        }
        self.tiers = [tier for tier in (Tier.HOST, Tier.DISK) if self._storages[tier]]
        self.load_rate = {tier: ThroughputEstimate() for tier in self.tiers}  # in bytes
        self.last_job_id = self._done = 0
        self._progress = threading.Condition()
        self._thread = ThreadPoolExecutor(1, "mover")
        self._quiet_until = 0.0

    def submit(self, work: Callable[[], T]) -> Future[T]:
        self.last_job_id += 1
        job = self._thread.submit(work)
        # Counting is a separate job, because the caller may cancel the work.
        self._thread.submit(self._count_done)
        return job

    def wait(self, job_id: int) -> None:
        if self._done < job_id:
            with self._progress:
                self._progress.wait_for(lambda: self._done >= job_id)

    def run_copies(self, copies: Sequence[Copy]) -> list[Copy]:
        """Makes the copies, and returns those that failed."""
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
                self.load_rate[copy.source].record(size, time.perf_counter() - began)
        return failed

    def copy(self, name: str, source: Run, target: Run) -> None:
        read, write = (
            self._storages[source.tier][name].read,
            self._storages[target.tier][name].write,
        )
        for piece in self.pieces(name, len(source.slots)):
            write(target.slots[piece], read(source.slots[piece]))

    def read(self, name: str, runs: Sequence[Run]) -> bytes:
        return b"".join(
            np.ascontiguousarray(self._storages[run.tier][name].read(run.slots)).data
            for run in runs
        )

    def write(self, name: str, slots: Slots, rows: Rows) -> None:
        self._storages[Tier.DEVICE][name].write(slots, rows)

    def pieces(self, name: str, slots: int) -> Iterator[slice]:
        size = max(1, PIECE_BYTES // max(1, self.slot_bytes[name]))
        return (slice(start, min(start + size, slots)) for start in range(0, slots, size))

    def warn(self, error: OSError) -> None:
        now = time.monotonic()
        if now >= self._quiet_until:
            self._quiet_until = now + SECONDS_BETWEEN_WARNINGS
            log.warning("The disk tier failed, so some prefixes will be computed again: %s", error)

    def _count_done(self) -> None:
        with self._progress:
            self._done += 1
            self._progress.notify_all()
