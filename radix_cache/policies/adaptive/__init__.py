"""Adaptive eviction: learns when prefixes are reused, and keeps those that earn the most hits.

A prefix's "kind" is its `Features`. `history` records reuse intervals, `hazard` fits a survival
model to them, and `policy` evicts the leaf with the fewest expected hits per second held.
"""

from radix_cache.policies.adaptive.policy import Adaptive

__all__ = ["Adaptive"]
