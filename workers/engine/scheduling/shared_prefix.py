"""One prefill for a burst of requests that share a new prefix."""

import numpy as np

from ace_kernels import PAGE_TOKENS
from workers.engine.cache.prefix_cache import KVAllocation, PrefixCache
from workers.engine.scheduling.sequence import Sequence


def awaits_shared_prefix(
    sequence: Sequence, running: dict[Sequence, KVAllocation], cache: PrefixCache
) -> bool:
    """Whether another request is about to store KV that this one could then reuse.

    It is prefilling a page or more of this prompt. Or this is its next turn, and it has ended but
    is still in the running step.
    """
    for earlier, allocation in running.items():
        if earlier.num_computed_tokens >= earlier.prompt_tokens:
            if earlier.ended and _shared_tokens(sequence, earlier) == earlier.prompt_tokens:
                return True
            continue
        shared = _shared_tokens(sequence, earlier)
        if shared - cache.reusable(sequence.tokens, sequence.reuse) >= PAGE_TOKENS:
            if earlier.num_computed_tokens < shared:
                allocation.branch_at(shared)
                return True
            cache.store(allocation, earlier.computed_tokens)
    return False


def _shared_tokens(later: Sequence, earlier: Sequence) -> int:
    """How much of the earlier prompt the later request could reuse."""
    if later.reuse.namespace != earlier.reuse.namespace:
        return 0
    most = min(later.length - 1, later.reuse.limit, earlier.prompt_tokens, earlier.reuse.limit)
    differences = np.flatnonzero(later.tokens[:most] != earlier.tokens[:most])
    return int(differences[0]) if len(differences) else most
