"""One prefill for a burst of requests that share a new prefix."""

import numpy as np

from ace_kernels import PAGE_TOKENS
from workers.engine.cache.prefix_cache import Claim, PrefixCache
from workers.engine.scheduling.sequence import Sequence


def awaits_shared_prefix(
    sequence: Sequence, running: dict[Sequence, Claim], cache: PrefixCache
) -> bool:
    """Whether another request is prefilling a page or more that this one could then reuse."""
    for leader, claim in running.items():
        if leader.computed >= leader.prompt_tokens:
            continue
        shared = _shared_tokens(sequence, leader)
        if shared - cache.reusable(sequence.tokens, sequence.scope) >= PAGE_TOKENS:
            if leader.computed < shared:
                cache.branch_at(claim, shared)
                return True
            cache.store(claim, leader.tokens[: leader.computed])
    return False


def _shared_tokens(follower: Sequence, leader: Sequence) -> int:
    """How much of the leader's prompt the follower could reuse."""
    if follower.scope.namespace != leader.scope.namespace:
        return 0
    most = min(follower.length - 1, follower.scope.limit, leader.prompt_tokens, leader.scope.limit)
    differences = np.flatnonzero(follower.tokens[:most] != leader.tokens[:most])
    return int(differences[0]) if len(differences) else most
