"""Choose where in a prompt a window or a recurrent state is kept for later requests."""

from ace_kernels import PAGE_TOKENS
from workers.engine.cache.reuse_limits import ReuseLimits

MIN_INTERVAL = 512
MAX_INTERVALS = 8  # per prompt, so that a long prompt cannot flush the pool
WINDOWS_PER_INTERVAL = 4


def checkpoints(
    reuse: ReuseLimits, *, reused: int, known: int, total: int, window: int
) -> list[int]:
    """The ascending depths at which to keep a checkpoint, in a prompt of `total` tokens.

    The tree has seen `known` of them. The ends of the prompt and the reply are always kept.
    """
    # The interval is a power of two, so that prompts of different lengths share most depths.
    minimum = max(MIN_INTERVAL, total // MAX_INTERVALS, WINDOWS_PER_INTERVAL * window)
    interval = 1 << (minimum - 1).bit_length()
    depths = {
        reuse.protect,  # the static prefix
        reuse.limit,
        min(reuse.header, total - 1),  # the next turn may rewrite all that follows
        min(reuse.settled, reuse.header, total - 1),  # and so may the next question
        *range(interval, total, interval),
    }
    if known - reused >= PAGE_TOKENS:  # two prompts have now branched here
        depths.add(known)
    return sorted(depth for depth in depths if reused < depth <= min(reuse.limit, total))
