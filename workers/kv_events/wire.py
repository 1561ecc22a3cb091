"""The KV events that vLLM and SGLang publish, as far as a tree needs them.

An event also carries token ids and the tenant's salt. Those fields are never decoded.
"""

import msgspec
from msgspec import Struct, structs

from bus.cache import Tier

BlockHash = int | bytes

STORED, REMOVED, CLEARED = "BlockStored", "BlockRemoved", "AllBlocksCleared"

_TIERS: dict[str | None, Tier] = {
    None: "device",
    "GPU": "device",
    "CPU": "host",
    "CPU_PINNED": "host",
    "DISK": "disk",
    "STORAGE": "disk",
}


class EventsLost(Exception):
    """The events no longer tell what the engine holds. The message says why."""


class KVEvent(Struct, gc=False):
    type: str
    block_hashes: list[BlockHash] = []
    parent_block_hash: BlockHash | None = None
    block_size: int = 0  # 0 where vLLM names a block that it has described before
    medium: str | None = None
    session_id: str | None = None
    group_idx: int | None = None  # a hybrid model on vLLM has several groups of layers
    kv_cache_spec_kind: str | None = None
    locality: str | None = None
    ownership: str | None = None

    @property
    def tier(self) -> Tier | None:
        """None for a pool that is not the engine's own, and may never report a removal."""
        return None if self.ownership or self.locality == "REMOTE" else _TIERS.get(self.medium)


class _Batch(Struct, array_like=True, gc=False):
    at: float
    events: list[KVEvent]


_BATCH = msgspec.msgpack.Decoder(_Batch)


def decode(payload: bytes, rank: int) -> list[KVEvent]:
    """One step's events. Each data-parallel rank has its own cache, so its own hashes."""
    try:
        events = _BATCH.decode(payload).events
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise EventsLost("its KV events have a format that this release does not know") from None
    return [_on_rank(event, rank) for event in events] if rank else events


def _on_rank(event: KVEvent, rank: int) -> KVEvent:
    parent = event.parent_block_hash
    return structs.replace(
        event,
        block_hashes=[hash((rank, block)) for block in event.block_hashes],
        parent_block_hash=None if parent is None else hash((rank, parent)),
    )
