"""Eviction policies, by name. LRU needs no object: it is the order that every pool keeps."""

from radix_cache.policies.adaptive import Adaptive
from radix_cache.policies.base import Policy, Visit
from radix_cache.policies.belady import Belady, next_uses

POLICIES: dict[str, type[Policy] | None] = {"lru": None, "adaptive": Adaptive, "belady": Belady}

__all__ = ["POLICIES", "Policy", "Visit", "next_uses"]
