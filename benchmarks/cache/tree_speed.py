"""The time of each tree operation, against the size of the tree and the length of the key.

python -m benchmarks.cache.tree_speed [--policy adaptive] [--nodes 1000000]
"""

import argparse
import gc
import statistics
import timeit
import tracemalloc
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import ParamSpec, TypeVar

import numpy as np

from radix_cache import FULL, Evict, Full, Insert, Prefix, RadixTree, Segments

SMALL = 10_000
HEAD, TAIL, HEADS = 256, 16, 100  # every key is one of a few heads, then a tail of its own
ROUNDS, REQUESTS = 8, 500

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class TimedTree:
    """A tree that stays the same size, as each request adds one leaf and evicts another."""

    def __init__(self, nodes: int, policy: str) -> None:
        self.tree = RadixTree(Full(HEADS * HEAD + nodes * TAIL), policy=policy)
        self.random = np.random.default_rng(0)
        self.times: dict[str, list[float]] = defaultdict(list)
        self.keys = 0
        slots = {FULL: np.arange(HEAD + TAIL)}
        while self.tree.node_count < nodes:
            self.tree.insert(Insert(self.new_key(), slots, self.keys / 100))
            if self.keys == SMALL // 2:
                self.add_leaves(nodes - SMALL)

    def add_leaves(self, leaves: int) -> None:
        """Add leaves directly under the heads: a million inserts would take minutes."""
        trie = self.tree._trie
        heads = {int(head.key[0]): head for head in trie.root.children.values()}
        for _ in range(leaves):
            self.keys += 1
            edge = np.int64(self.keys).tobytes() * TAIL
            leaf = trie.add(heads[-1 - self.keys % HEADS], "", edge, self.keys / 100)
            trie.primary.attach(trie.primary.device, leaf, np.arange(TAIL))

    def key(self, number: int) -> Prefix:
        return Prefix(np.repeat([-1 - number % HEADS, number], [HEAD, TAIL]))

    def new_key(self) -> Prefix:
        self.keys += 1
        return self.key(self.keys)

    def timed(
        self, call: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        began = perf_counter()
        result = call(*args, **kwargs)
        self.times[call.__name__].append(perf_counter() - began)
        return result

    def request(self) -> None:
        """Look up and revisit any two earlier keys, then store a new one."""
        tree, now, new = self.tree, self.keys / 100, self.new_key()
        looked_up, revisited = self.keys - self.random.integers(1, tree.node_count - HEADS, 2)
        self.timed(tree.match, self.key(looked_up))
        self.timed(tree.release, self.timed(tree.acquire, self.key(revisited), now), now)
        self.timed(tree.insert, Insert(new, {FULL: np.arange(HEAD + TAIL)}, now))
        self.timed(tree.evict, Evict(TAIL, now))


def against_tree_size(policy: str, nodes: int) -> None:
    gc.disable()  # only while the trees are built, which is not timed
    timed_trees = [TimedTree(SMALL, policy), TimedTree(nodes, policy)]
    gc.collect()
    gc.enable()
    for timed_tree in timed_trees * ROUNDS:
        for _ in range(REQUESTS):
            timed_tree.request()
    print(f"| {policy}, median µs | {SMALL:,} nodes | {nodes:,} nodes | Ratio |")
    print("| --- | ---: | ---: | ---: |")
    for name in timed_trees[0].times:
        small, large = (statistics.median(each.times[name]) * 1e6 for each in timed_trees)
        print(f"| `{name}` | {small:.1f} | {large:.1f} | {large / small:.2f} |")


def microseconds(call: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(call, number=20, repeat=25)) / 20 * 1e6


def match_times(length: int) -> str:
    """A conversation of 20 turns, matched whole and with its last token changed."""
    tokens = np.arange(length, dtype=np.int32)
    tree = RadixTree(Full(length))
    for end in range(length // 20, length + 1, length // 20):
        tree.insert(Insert(Prefix(tokens[:end]), {FULL: np.arange(end)}, 0))
    packed, changed = Prefix(tokens), np.append(tokens[:-1], np.int32(-1))
    assert (tree.match(packed).length, tree.match(Prefix(changed)).length) == (length, length - 1)
    calls = (lambda: tree.match(packed), lambda: tree.match(Prefix(changed)))
    return " | ".join(f"{microseconds(call):.0f}" for call in calls)


def index_costs(count: int = 20_000) -> None:
    keys = [Prefix([0, 1, number % 50, 3, 4, number, *range(6)]) for number in range(count)]
    sizes = {FULL: np.full(12, 100)}

    def filled() -> RadixTree:
        tree = RadixTree(Segments(1 << 40))
        for key in keys:
            tree.insert(Insert(key, sizes, 0))
        return tree

    insert = min(timeit.repeat(filled, number=1, repeat=3)) / count * 1e6
    tracemalloc.start()
    tree = filled()
    node = tracemalloc.get_traced_memory()[0] / tree.node_count
    tracemalloc.stop()
    match = microseconds(lambda: tree.match(keys[0]))
    print(f"Index, 12 segments: match {match:.1f} µs, insert {insert:.1f} µs, {node:.0f} B a node")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", choices=["lru", "adaptive"], default="adaptive")
    parser.add_argument("--nodes", type=int, default=1_000_000)
    arguments = parser.parse_args()
    index_costs()
    print("\n| Tokens | Match, µs | With packing and a mismatch, µs |\n| ---: | ---: | ---: |")
    for length in (5000, 50_000, 500_000):
        print(f"| {length:,} | {match_times(length)} |")
    print()
    against_tree_size(arguments.policy, arguments.nodes)


if __name__ == "__main__":
    main()
