"""Fair shares, and the learned limit that keeps the order ours."""

from collections import Counter

import pytest

from bus.cache import Flow
from tests.gateway.queue.slot_engine import SlotEngine


def served_first(flows, count, **options):
    """Queues 200 turns of each flow, and counts whose were the first to be served."""
    engine = SlotEngine(slots=1, max_in_flight=1)
    engine.send(Flow(tenant="earlier"))
    for flow in flows:
        for _ in range(200):
            engine.send(flow, **options.get(flow.tenant, {}))
    engine.run(count + 0.5)
    served = Counter(turn.flow for turn in engine.began)
    return [served[flow] for flow in flows]


def test_tenants_share_first_then_keys_then_end_users():
    flows = [Flow(tenant="a", key=1), Flow(tenant="b", key=2)]
    flows += [Flow(tenant="b", key=3, user=user) for user in (1, 2)]
    assert served_first(flows, 80) == pytest.approx([40, 20, 10, 10], abs=1)


def test_shares_are_in_tokens_and_each_reply_counts():
    flows = [Flow(tenant="plain"), Flow(tenant="long"), Flow(tenant="many")]
    served = served_first(flows, 70, long={"tokens": 550}, many={"places": 4})
    assert served == pytest.approx([40, 10, 20], abs=2)


def test_a_higher_priority_goes_first_and_batch_is_not_starved():
    flows = [Flow("batch"), Flow("normal"), Flow("interactive")]
    assert served_first(flows, 3)[0] == 0
    assert served_first(flows, 124) == pytest.approx([4, 20, 100], abs=2)


@pytest.mark.parametrize("max_in_flight", [4, None])
def test_beside_a_flood_another_key_gets_the_next_place(max_in_flight):
    engine = SlotEngine(slots=4, max_in_flight=max_in_flight)
    for _ in range(256):
        engine.send(Flow(key=1))
    engine.run(4.5)
    other = engine.send(Flow(key=2))
    engine.run(62)
    assert engine.wait_of(other) <= 1
    assert len(engine.began) == 257  # the limit left no slot empty


def test_the_gap_between_two_streams_of_a_one_slot_engine_does_not_raise_its_limit():
    engine = SlotEngine(slots=1, seconds=2)
    for _ in range(256):
        engine.send()
    for _ in range(20):
        engine.run(1)
        assert engine.endpoint.in_flight <= 16


def test_a_first_flood_of_plain_replies_does_not_pass_whole():
    engine = SlotEngine(slots=4, seconds=1)
    for _ in range(256):
        engine.send(stream=False)
    engine.run(2)
    assert engine.endpoint.in_flight <= 64


@pytest.mark.parametrize(("stream", "longest_wait"), [(True, 1), (False, 3.2)])
def test_an_engine_that_takes_everything_is_soon_sent_everything(stream, longest_wait):
    engine = SlotEngine(slots=1000, seconds=5)
    first = [engine.send(stream=stream) for _ in range(200)]
    engine.run(longest_wait + 5)
    second = [engine.send(stream=stream) for _ in range(200)]
    assert max(map(engine.wait_of, first)) < longest_wait
    assert max(map(engine.wait_of, second)) == 0
