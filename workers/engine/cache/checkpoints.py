"""Choose where in a prompt a window or a recurrent state is kept for later requests."""

from ace_kernels import PAGE_TOKENS
from workers.engine.cache.scope import Scope

LEAST_INTERVAL = 512
MOST_INTERVALS = 8  # in one prompt, so that a long one cannot flush the pool
WINDOWS_PER_INTERVAL = 4


def checkpoints(scope: Scope, *, reused: int, known: int, total: int, window: int) -> list[int]:
    """Ascending depths in a prompt of `total` tokens, of which the tree has seen `known`.

    The ends of the prompt and of the reply are kept anyway.
    """
    # A power of two, so that prompts of different lengths agree on most depths.
    least = max(LEAST_INTERVAL, total // MOST_INTERVALS, WINDOWS_PER_INTERVAL * window)
    interval = 1 << (least - 1).bit_length()
    depths = {
        scope.protect,  # the static prefix
        scope.limit,
        min(scope.header, total - 1),  # the next turn may rewrite all that follows
        *range(interval, total, interval),
    }
    if known - reused >= PAGE_TOKENS:  # two prompts have now branched here
        depths.add(known)
    return sorted(depth for depth in depths if reused < depth <= min(scope.limit, total))
