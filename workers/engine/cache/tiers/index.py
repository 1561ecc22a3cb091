"""The disk tier's index file: which tokens lie in which slots, with their checksums and marks.

It is a header that names the format, the SHA-256 of the rest, and an `Index` in msgpack.
"""

from collections.abc import Mapping, Sequence
from hashlib import sha256

import msgspec
import numpy as np
from msgspec import Struct

from radix_cache import FULL, Slots, StoredNode
from workers.engine.cache.marks import SavedMark
from workers.engine.cache.tiers.file_storage import UNWRITTEN

HEADER = b"ace-fleet kv index, version 1\n"
_BODY = len(HEADER) + sha256().digest_size


class SavedNode(Struct, frozen=True, array_like=True):
    node_id: int
    parent: int | None  # the parent's position in the list, always an earlier one
    namespace: str
    key: bytes
    last_accessed: float
    slots: dict[str, bytes]  # by component, little-endian int64 pairs: a slot and its checksum


class Index(Struct, frozen=True):
    identity: str
    nodes: list[SavedNode]
    marks: list[SavedMark]
    flushes: tuple[str, ...] = ()  # ids of the flushes that were already applied


def saved_node(record: StoredNode, checksums: Mapping[str, Slots]) -> SavedNode:
    slots = {
        name: np.column_stack([slots, checksums[name][slots]]).astype("<i8").tobytes()
        for name, slots in record.slots.items()
    }
    return SavedNode(
        record.node_id, record.parent, record.namespace, record.key, record.last_accessed, slots
    )


def encode(index: Index) -> bytes:
    body = msgspec.msgpack.encode(index)
    return HEADER + sha256(body).digest() + body


def decode(data: bytes, identity: str) -> Index:
    """Raises ValueError, with the reason, unless this engine can trust the index."""
    if not data.startswith(HEADER):
        raise ValueError("it is of another format or version")
    body = memoryview(data)[_BODY:]
    if sha256(body).digest() != data[len(HEADER) : _BODY]:
        raise ValueError("it is torn or damaged")
    try:
        index = msgspec.msgpack.decode(body, type=Index)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"it cannot be parsed: {error}") from error
    if index.identity != identity:
        raise ValueError("it was written with other weights, precision or kernels")
    return index


def usable_records(nodes: Sequence[SavedNode], checksums: Mapping[str, Slots]) -> list[StoredNode]:
    """The nodes that lead to a usable prefix. Their slots' checksums are entered in `checksums`.

    A stop may have run out of time or room, and the tier may have shrunk since.
    """
    intact: dict[int | None, dict[str, Slots]] = {None: {}}
    for at, node in enumerate(nodes):
        pairs = _intact_pairs(node, checksums)
        if FULL in pairs and node.parent in intact:
            intact[at] = pairs
    wanted: set[int | None] = set()
    for at in reversed(range(len(nodes))):
        if at in wanted or len(intact.get(at, ())) == len(checksums):
            wanted |= {at, nodes[at].parent}

    positions: dict[int | None, int | None] = {None: None}
    records: list[StoredNode] = []
    for at, node in enumerate(nodes):
        if at in wanted:
            slots = {name: pairs[:, 0] for name, pairs in intact[at].items()}
            for name, found in intact[at].items():
                checksums[name][found[:, 0]] = found[:, 1]
            parent, positions[at] = positions[node.parent], len(records)
            records.append(
                StoredNode(
                    parent, node.namespace, node.key, slots, node.last_accessed, node.node_id
                )
            )
    return records


def _intact_pairs(node: SavedNode, checksums: Mapping[str, Slots]) -> dict[str, Slots]:
    intact: dict[str, Slots] = {}
    for name in node.slots.keys() & checksums.keys():
        pairs = np.frombuffer(node.slots[name], "<i8").reshape(-1, 2)
        slots, sums = pairs.T
        if np.all((slots >= 0) & (slots < len(checksums[name])) & (sums != UNWRITTEN)):
            intact[name] = pairs
    return intact
