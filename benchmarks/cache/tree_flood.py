"""How many of their hits recurring system prompts keep under a flood of unique prompts.

python -m benchmarks.cache.tree_flood
"""

import numpy as np

from radix_cache import FULL, Evict, Full, Insert, Prefix, RadixTree

POOL = 100_000
SYSTEM_PROMPTS, SYSTEM_TOKENS, QUESTION_TOKENS = 8, 2000, 200
FLOOD_TOKENS = 2000  # in each unique prompt
WARM_UP_ROUNDS, FLOODED_ROUNDS = 3, 10


class Traffic:
    def __init__(self, policy: str, protect: bool) -> None:
        self.tree = RadixTree(Full(POOL), policy=policy)
        self.protect = protect
        self.random = np.random.default_rng(0)
        self.systems = [self.tokens(SYSTEM_TOKENS) for _ in range(SYSTEM_PROMPTS)]
        self.now = 0.0

    def tokens(self, count: int) -> list[int]:
        return list(self.random.integers(50_000, size=count))

    def serve(self, system: list[int], rest: int) -> int:
        self.now += self.random.exponential(0.1)
        tree, now, prefix = self.tree, self.now, Prefix(system + self.tokens(rest))
        lease = tree.acquire(prefix, now)
        cached = lease.length
        if self.protect and system and cached >= len(system):  # it has recurred
            tree.protect(prefix.head(len(system)), now)
        tree.evict(Evict(tree.used + len(prefix) - cached - POOL, now))
        tree.insert(Insert(prefix, {FULL: np.arange(len(prefix) - cached)}, now, lease))
        tree.release(lease, now)
        return min(cached, len(system))

    def round(self, flood: int) -> int:
        """Each system prompt once, shuffled among `flood` unique tokens. Returns their hits."""
        requests = [(system, QUESTION_TOKENS) for system in self.systems]
        requests += [([], FLOOD_TOKENS)] * (flood // FLOOD_TOKENS)
        return sum(self.serve(*requests[at]) for at in self.random.permutation(len(requests)))


def hits(policy: str, protect: bool, flood: int) -> int:
    traffic = Traffic(policy, protect)
    for _ in range(WARM_UP_ROUNDS):
        traffic.round(0)
    return sum(traffic.round(flood) for _ in range(FLOODED_ROUNDS))


def main() -> None:
    print("| Policy | Protected | 10 pools in all | 10 pools between two uses |")
    print("| --- | --- | ---: | ---: |")
    for policy in ("lru", "adaptive"):
        for protect in (False, True):
            baseline = hits(policy, protect, 0)
            light, heavy = (hits(policy, protect, flood) / baseline for flood in (POOL, 10 * POOL))
            print(f"| {policy} | {'yes' if protect else 'no'} | {light:.0%} | {heavy:.0%} |")


if __name__ == "__main__":
    main()
