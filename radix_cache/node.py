"""A node of the tree, and the entries that say where its slots lie."""

from __future__ import annotations

from collections.abc import Iterator
from enum import StrEnum
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from radix_cache.pool import Entry

Slots = NDArray[np.integer[Any]]
Label = bytes | tuple[str, bytes]  # a child's first page; under the root, with its namespace


class Tier(StrEnum):
    DEVICE = "device"
    HOST = "host"
    DISK = "disk"


class Retention(StrEnum):
    NORMAL = "normal"
    SESSION = "session"
    PROTECTED = "protected"
    PINNED = "pinned"


class Node:
    """A run of key elements that every prefix through it shares. Callers only read it."""

    __slots__ = (
        "children",
        "depth",
        "edge",
        "entries",
        "hits",
        "last_accessed",
        "namespace",
        "node_id",
        "note",
        "parent",
        "ref_count",
        "resident_children",
        "size",
    )

    def __init__(
        self, node_id: int, parent: Node | None, namespace: str, edge: bytes, depth: int, pools: int
    ) -> None:
        self.node_id = node_id
        self.parent: Node = parent or self  # the root is its own parent
        self.children: dict[Label, Node] = {}
        self.namespace = namespace
        self.edge = edge
        self.depth = depth  # key elements from the root to this node's end
        self.size = 0  # tokens
        self.entries: list[Entry | None] = [None] * pools
        self.ref_count = 0  # leases that run through this node
        self.last_accessed = 0.0
        self.hits = 0
        self.note: Any = None  # whatever the eviction policy stores on this node
        self.resident_children = 0  # children on the device; counted only for a policy

    @property
    def key(self) -> NDArray[np.int64]:
        """This node's ids, as a read-only view."""
        return np.frombuffer(self.edge, np.int64)

    @property
    def value(self) -> Slots | None:
        """The first component's slots on the device, if they are there."""
        entry = self.entries[0]
        return entry.slots if entry else None

    @property
    def length(self) -> int:
        return self.depth - self.parent.depth

    def upward(self, start: int = 0) -> Iterator[Node]:
        """This node, then its ancestors, as long as they hold an element at or past `start`."""
        node = self
        while node.depth > start:
            yield node
            node = node.parent

    def subtree(self) -> list[Node]:
        """This node and all below it, parents first."""
        nodes = [self]
        for node in nodes:
            nodes.extend(node.children.values())
        return nodes

    def __repr__(self) -> str:
        return f"Node({self.node_id}, elements {self.parent.depth} to {self.depth})"
