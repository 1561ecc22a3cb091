"""The audit finds what it claims to find."""

import pytest

from radix_cache import FULL, AuditError, Full
from tests.radix_cache.cache import Cache


@pytest.fixture
def cache():
    cache = Cache(Full(5))
    cache.serve([1, 2, 3])
    return cache


def test_slots_may_be_free_or_held(cache):
    cache.tree.audit(free={FULL: [0]}, held={FULL: [1]})
    with pytest.raises(AuditError, match="4 slots have an owner, not 5"):
        cache.tree.audit(free={FULL: [0]})


def test_a_slot_with_two_owners(cache):
    with pytest.raises(AuditError, match=r"slots \[2\] have two owners"):
        cache.tree.audit(free={FULL: [0, 1]}, held={FULL: [2]})


def test_a_lock_without_a_lease(cache):
    cache.tree.nodes()[0].ref_count += 1
    with pytest.raises(AuditError, match="ref_count"):
        cache.audit()


def test_a_size_that_drifted(cache):
    cache.tree.pool().used += 1
    with pytest.raises(AuditError, match="sizes are wrong"):
        cache.audit()
