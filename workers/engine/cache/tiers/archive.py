"""The disk tier's folder across restarts: take it over, keep its index, and fill it at a stop."""

import asyncio
import fcntl
import logging
import os
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import numpy as np

from radix_cache import Copy, RadixTree
from workers.engine.cache.marks import MarkLedger
from workers.engine.cache.plan import Plan
from workers.engine.cache.tiers import index
from workers.engine.cache.tiers.disk import UNWRITTEN, DiskShelf
from workers.engine.cache.tiers.mover import Mover
from workers.engine.errors import StartupError

MOST_INDEX_BYTES_PER_SLOT = 1024  # a node for each slot, and then some; more is a foreign file
INDEX_SHARE_OF_STOP = 0.2  # of a stop's time, left for writing the index

log = logging.getLogger(__name__)


class Archive:
    def __init__(
        self,
        plan: Plan,
        slot_bytes: Mapping[str, int],
        tree: RadixTree,
        marks: MarkLedger,
        flushes: deque[str],
    ) -> None:
        if plan.folder is None:
            raise StartupError("A disk tier needs a folder; set kv_folder, or disk_kv_tokens to 0.")
        self._lock = _lock(plan.folder)
        self._path = plan.folder / "index"
        self._identity = plan.identity
        self._tree = tree
        self._marks = marks
        self._flushes = flushes
        self.shelves = {
            name: DiskShelf(plan.folder / f"{name}.kv", plan.disk[name], size)
            for name, size in slot_bytes.items()
        }
        self._checksums = {name: shelf.checksums for name, shelf in self.shelves.items()}
        self._restore(most_bytes=(1 << 20) + MOST_INDEX_BYTES_PER_SLOT * sum(plan.disk.values()))

    def save_index(self, mover: Mover) -> Future[None]:
        """Record what lies on disk now. No transfer may be under way."""
        records, marks, flushes = self._tree.stored(), self._marks.saved(), tuple(self._flushes)

        def write() -> None:
            nodes = [index.saved_node(record, self._checksums) for record in records]
            draft = self._path.with_suffix(".new")
            try:
                draft.unlink(missing_ok=True)
                draft.touch(0o600, exist_ok=False)
                draft.write_bytes(index.encode(index.Index(self._identity, nodes, marks, flushes)))
                draft.replace(self._path)
            except OSError as error:
                mover.warn(error)

        return mover.submit(write)

    async def close(self, mover: Mover, seconds: float) -> None:
        """Move all that fits to disk, the most recently used first, for as long as time lasts."""
        deadline = time.monotonic() + seconds * (1 - INDEX_SHARE_OF_STOP)
        if transfer := self._tree.demote_all(time.time()).transfer:
            await asyncio.wrap_future(
                mover.submit(lambda: self._copy_hottest(mover, transfer.copies, deadline))
            )
            self._tree.finish(transfer, time.time())  # the index tells which slots were written
        await asyncio.wrap_future(self.save_index(mover))
        os.close(self._lock)

    def _copy_hottest(self, mover: Mover, copies: Sequence[Copy], deadline: float) -> None:
        # Order matters only where copies share a slot, and there the last one alone counts.
        taken = {name: np.zeros(len(sums), np.bool_) for name, sums in self._checksums.items()}
        lasting = []
        for copy in reversed(copies):
            name, sources, targets = copy.component, copy.source_slots, copy.target_slots
            mine = ~taken[name][targets]
            taken[name][targets], self._checksums[name][targets] = True, UNWRITTEN
            lasting.append(replace(copy, source_slots=sources[mine], target_slots=targets[mine]))
        for copy in sorted(lasting, key=lambda copy: (-copy.node.last_accessed, copy.start)):
            for piece in mover.pieces(copy.component, len(copy.source_slots)):
                if time.monotonic() >= deadline:
                    return
                sources, targets = copy.source_slots[piece], copy.target_slots[piece]
                mover.make([replace(copy, source_slots=sources, target_slots=targets)])

    def _restore(self, most_bytes: int) -> None:
        try:
            if self._path.is_file():
                with self._path.open("rb") as file:
                    saved = index.decode(file.read(most_bytes), self._identity)
                records = index.usable_records(saved.nodes, self._checksums)
                nodes = self._tree.restore(records, time.time())
                former_ids = (record.node_id for record in records)
                self._marks.restore(saved.marks, dict(zip(former_ids, nodes, strict=True)))
                self._flushes.extend(saved.flushes)
        except (OSError, ValueError) as error:
            log.warning("The disk tier starts empty, ignoring %s: %s", self._path, error)
            for checksums in self._checksums.values():
                checksums[:] = UNWRITTEN
        for shelf in self.shelves.values():
            shelf.trim()


def _lock(folder: Path) -> int:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise StartupError(
            f"The disk tier cannot use {folder} ({error.strerror}); "
            "make it a writable folder, or set disk_kv_tokens to 0."
        ) from error
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        os.close(handle)
        raise StartupError(f"Another engine keeps its disk tier in {folder}; stop it.") from error
    return handle
