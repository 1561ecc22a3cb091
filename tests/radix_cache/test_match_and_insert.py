"""Matching to the exact token, inside a namespace, and what an insert takes or hands back."""

import numpy as np
import pytest

from radix_cache import FULL, Evict, Full, Insert, Prefix, RadixTree, Segments, Window
from tests.radix_cache.cache import Cache, ids


def test_a_branch_splits_the_shared_head_from_both_tails():
    cache = Cache(Full(10))
    cache.serve([1, 2, 3, 4])
    assert cache.serve([1, 2, 9]) == 2
    head, *tails = cache.tree.nodes()
    assert head.key.tolist() == [1, 2]
    assert [tail.key.tolist() for tail in tails] == [[3, 4], [9]]
    assert all(tail.parent is head for tail in tails)
    assert [len(node.value) for node in cache.tree.nodes()] == [2, 2, 1]


@pytest.mark.parametrize("agree", [0, 1, 2, 25_000, 49_999])
def test_a_long_key_matches_to_the_token(agree):
    cache = Cache(Full(50_000))
    key = ids(0, 50_000)
    cache.serve(key)
    key[agree] += 1 << 40  # differs in a high byte only
    assert cache.cached(key) == agree
    assert cache.tree.node_count == 1


def test_a_duplicate_insert_hands_its_slots_back():
    tree = RadixTree(Full(10))
    tree.insert(Insert(Prefix([1, 2]), {FULL: np.array([0, 1])}, 0))
    inserted = tree.insert(Insert(Prefix([1, 2, 3]), {FULL: np.array([5, 6, 7])}, 0))
    assert (inserted.known, inserted.duplicates[FULL].tolist()) == (2, [5, 6])
    assert tree.slots(tree.acquire(Prefix([1, 2, 3]), 0)).tolist() == [0, 1, 7]


def test_namespaces_share_nothing_and_leave_nothing_behind():
    cache = Cache(Full(6))
    assert [cache.serve([1, 2, 3], f"tenant {n}") for n in range(100)] == [0] * 100
    assert [node.namespace for node in cache.tree.nodes()] == ["tenant 98", "tenant 99"]
    assert len(cache.tree.nodes()[0].parent.children) == 2


def test_bigrams_match_only_where_the_next_token_agrees_too():
    tree = RadixTree(Full(10), bigram=True)
    tree.insert(Insert(Prefix([1, 2, 3, 4]), {FULL: np.arange(3)}, 0))
    lengths = [tree.match(Prefix(key)).length for key in ([1, 2, 3, 4], [1, 2, 3, 9], [1, 9], [1])]
    assert lengths == [3, 2, 0, 0]


def test_segments_are_weighed_in_tokens():
    tree = RadixTree(Segments(1000))
    tree.insert(Insert(Prefix([-7, 8, 9]), {FULL: np.array([100, 20, 3])}, 0))
    match = tree.match(Prefix([-7, 8, 1]))
    assert (match.length, match.size, tree.used) == (2, 120, 123)
    tree.evict(Evict(4, 0))
    assert [(row.depth, row.size) for row in tree.snapshot()] == [(1, 100)]
    tree.audit()


def test_a_chain_100_000_nodes_deep():
    depth = 100_000
    tree, prefix = RadixTree(Full(depth)), Prefix(np.arange(depth))
    lease = tree.acquire(prefix, 0)
    for at in range(depth):
        tree.insert(Insert(prefix.head(at + 1), {FULL: np.array([at])}, 0, lease))
    tree.release(lease, 0)
    assert tree.node_count == tree.match(prefix).length == depth
    tree.audit({FULL: []})
    assert len(tree.evict(Evict(depth // 2, 0)).freed[FULL]) == depth // 2
    assert tree.compress() == depth // 2 - 1
    assert len(tree.flush(0)[FULL]) == depth // 2


@pytest.mark.parametrize(
    ("slots", "complaint"),
    [
        ({FULL: np.arange(2)}, "takes 3 to 3 full slots, not 2"),
        ({FULL: np.arange(4)}, "not 4"),
        ({FULL: np.arange(3), "mamba": np.arange(1)}, "no 'mamba' component"),
    ],
)
def test_an_insert_with_the_wrong_slots_changes_nothing(slots, complaint):
    tree = RadixTree(Full(10))
    with pytest.raises(ValueError, match=complaint):
        tree.insert(Insert(Prefix([1, 2, 3]), slots, 0))
    assert tree.node_count == 0


def test_a_lease_serves_one_prefix_and_is_released_once():
    cache = Cache(Full(10))
    cache.serve([1, 2])
    lease = cache.tree.acquire(Prefix([1, 2]), 0)
    with pytest.raises(ValueError, match="not on a head"):
        cache.tree.insert(Insert(Prefix([1, 3, 4]), {FULL: np.arange(1)}, 0, lease))
    cache.tree.release(lease, 0)
    with pytest.raises(ValueError, match="released already"):
        cache.tree.release(lease, 0)
    cache.audit()


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (RadixTree, "at least one component"),
        (lambda: RadixTree(Full(1), Full(2)), "name of its own"),
        (lambda: RadixTree(Full(1), page_size=0), "page"),
        (lambda: RadixTree(Full(1), policy="fifo"), "choose from lru"),
        (lambda: RadixTree(Full(1), pinned_share=50), "between 0 and 1"),
        (lambda: Full(-1), "negative"),
        (lambda: Window(1, window=0), "at least one token"),
        (lambda: Segments(1, host=1), "no data"),
    ],
)
def test_bad_settings_are_refused(build, complaint):
    with pytest.raises(ValueError, match=complaint):
        build()
