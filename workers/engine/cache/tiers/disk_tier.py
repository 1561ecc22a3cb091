"""Manage the disk tier's folder: lock it, restore and save its index, and fill it at shutdown."""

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
from workers.engine.cache.config import CacheConfig
from workers.engine.cache.marks import MarkIndex
from workers.engine.cache.tiers import index
from workers.engine.cache.tiers.copy_worker import CopyWorker
from workers.engine.cache.tiers.file_storage import UNWRITTEN, FileStorage
from workers.engine.clock import steady_time
from workers.engine.errors import StartupError

MAX_INDEX_BYTES_PER_SLOT = 1024  # generous; a larger file is not our index
INDEX_SHARE_OF_STOP = 0.2  # the share of the shutdown time that is left for writing the index

log = logging.getLogger(__name__)


class DiskTier:
    def __init__(
        self,
        config: CacheConfig,
        slot_bytes: Mapping[str, int],
        tree: RadixTree,
        marks: MarkIndex,
        flushes: deque[str],
    ) -> None:
        if config.folder is None:
            raise StartupError("A disk tier needs a folder; set kv_folder, or disk_kv_tokens to 0.")
        self._lock = _lock(config.folder)
        self._path = config.folder / "index"
        self._identity = config.identity
        self._tree = tree
        self._marks = marks
        self._flushes = flushes
        self.storages = {
            name: FileStorage(config.folder / f"{name}.kv", config.disk[name], size)
            for name, size in slot_bytes.items()
        }
        self._checksums = {name: storage.checksums for name, storage in self.storages.items()}
        self._restore(max_bytes=(1 << 20) + MAX_INDEX_BYTES_PER_SLOT * sum(config.disk.values()))

    def save_index(self, copier: CopyWorker) -> Future[None]:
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
                copier.warn(error)

        return copier.submit(write)

    async def close(self, copier: CopyWorker, seconds: float) -> None:
        """Writes all that fits to disk, the most recently used first, until time runs out."""
        deadline = time.monotonic() + seconds * (1 - INDEX_SHARE_OF_STOP)
        if transfer := self._tree.demote_all(steady_time()).transfer:
            await asyncio.wrap_future(
                copier.submit(lambda: self._copy_most_recent(copier, transfer.copies, deadline))
            )
            self._tree.finish(transfer, steady_time())  # the index tells which slots were written
        await asyncio.wrap_future(self.save_index(copier))
        os.close(self._lock)

    def _copy_most_recent(
        self, copier: CopyWorker, copies: Sequence[Copy], deadline: float
    ) -> None:
        # Order matters only where copies share a slot, and there the last one alone counts.
        taken = {name: np.zeros(len(sums), np.bool_) for name, sums in self._checksums.items()}
        lasting = []
        for copy in reversed(copies):
            name, sources, targets = copy.component, copy.source_slots, copy.target_slots
            mine = ~taken[name][targets]
            taken[name][targets], self._checksums[name][targets] = True, UNWRITTEN
            lasting.append(replace(copy, source_slots=sources[mine], target_slots=targets[mine]))
        for copy in sorted(lasting, key=lambda copy: (-copy.node.last_accessed, copy.start)):
            for piece in copier.pieces(copy.component, len(copy.source_slots)):
                if time.monotonic() >= deadline:
                    return
                sources, targets = copy.source_slots[piece], copy.target_slots[piece]
                copier.run_copies([replace(copy, source_slots=sources, target_slots=targets)])

    def _restore(self, max_bytes: int) -> None:
        try:
            if self._path.is_file():
                with self._path.open("rb") as file:
                    saved = index.decode(file.read(max_bytes), self._identity)
                records = index.usable_records(saved.nodes, self._checksums)
                nodes = self._tree.restore(records, steady_time())
                former_ids = (record.node_id for record in records)
                self._marks.restore(saved.marks, dict(zip(former_ids, nodes, strict=True)))
                self._flushes.extend(saved.flushes)
        except (OSError, ValueError) as error:
            log.warning("The disk tier starts empty, ignoring %s: %s", self._path, error)
            for checksums in self._checksums.values():
                checksums[:] = UNWRITTEN
        for storage in self.storages.values():
            storage.trim()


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
