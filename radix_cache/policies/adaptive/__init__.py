"""Adaptive eviction: learn when each kind of prefix comes back, and keep what pays for its room.

`history` remembers past prompts, cached or not; `returns` estimates from it how soon each kind
comes back; `policy` evicts the leaf that its `chart` gives the fewest hits per second held.
"""

from radix_cache.policies.adaptive.policy import Adaptive

__all__ = ["Adaptive"]
