"""The one prefix tree: for engines' KV slots, the gateway's index and the simulator."""

from radix_cache.calls import (
    Copy,
    Evict,
    Evicted,
    Freed,
    Insert,
    Inserted,
    Lease,
    Match,
    PinRefused,
    Run,
    Transfer,
)
from radix_cache.components import (
    COMPRESSED,
    FULL,
    STATE,
    WINDOW,
    Component,
    Compressed,
    Full,
    Segments,
    State,
    Window,
)
from radix_cache.events import Event, EventKind, NodeRow
from radix_cache.keys import Prefix
from radix_cache.node import Node, Retention, Slots, Tier
from radix_cache.operations.audit import AuditError
from radix_cache.operations.restart import StoredNode
from radix_cache.policies import POLICIES, Policy, Visit, next_uses
from radix_cache.tree import RadixTree

__all__ = [
    "COMPRESSED",
    "FULL",
    "POLICIES",
    "STATE",
    "WINDOW",
    "AuditError",
    "Component",
    "Compressed",
    "Copy",
    "Event",
    "EventKind",
    "Evict",
    "Evicted",
    "Freed",
    "Full",
    "Insert",
    "Inserted",
    "Lease",
    "Match",
    "Node",
    "NodeRow",
    "PinRefused",
    "Policy",
    "Prefix",
    "RadixTree",
    "Retention",
    "Run",
    "Segments",
    "Slots",
    "State",
    "StoredNode",
    "Tier",
    "Transfer",
    "Visit",
    "Window",
    "next_uses",
]
