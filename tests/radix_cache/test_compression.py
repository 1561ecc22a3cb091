"""Chains merge when asked, and only where nothing is lost by it."""

from radix_cache import Full, Prefix, State
from tests.radix_cache.cache import Cache, ids


def conversation(*components):
    cache = Cache(*components)
    for length in (3, 6, 9):
        cache.serve(ids(0, length))
    return cache


def test_the_turns_of_a_conversation_become_one_node():
    cache = conversation(Full(20))
    slots = [slot for node in cache.tree.nodes() for slot in node.value]
    assert cache.tree.compress() == 2
    (node,) = cache.tree.nodes()
    assert (node.key.tolist(), node.value.tolist()) == (ids(0, 9), slots)


def test_a_head_used_since_or_held_keeps_its_own_node():
    cache = conversation(Full(40))
    cache.serve(ids(0, 6))
    cache.tree.protect(Prefix(ids(0, 3)), 0)
    assert cache.tree.compress() == 0


def test_checkpoints_keep_their_nodes():
    assert conversation(Full(20), State(4)).tree.compress() == 0
