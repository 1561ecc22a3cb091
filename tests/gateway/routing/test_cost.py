"""The routing cost, on situations small enough to judge by eye."""

from collections import Counter

from gateway.routing.cost import Candidate, Demand, choose

NEW = Demand(8050, static_tokens=8000, reply_tokens=500)


def test_a_hot_system_prompt_spreads_when_its_replies_are_long():
    def choice(running):
        return choose(NEW, [Candidate(0, cached_tokens=8000, in_flight=running), Candidate(1)])

    assert [choice(running) for running in (0, 2)] == [0, 1]


def test_under_even_traffic_a_system_prompt_is_not_copied():
    assert choose(NEW, [Candidate(0, cached_tokens=8000, recent=64), Candidate(1, recent=40)]) == 0


def test_a_conversation_leaves_only_an_endpoint_that_is_swamped():
    def choice(running):
        home = Candidate(0, cached_tokens=8030, is_home=True, in_flight=running, recent=64)
        return choose(NEW, [home, Candidate(1, cached_tokens=8000)])

    assert [choice(running) for running in (0, 15, 40)] == [0, 0, 1]


def test_a_request_waits_for_its_document_rather_than_prefill_it_again():
    loading = Candidate(0, cached_tokens=2800, in_flight=9, queued_tokens=4600)
    assert choose(Demand(3000, reply_tokens=100), [loading, Candidate(1)]) == 0


def test_a_hot_document_spreads_in_the_end():
    swamped = Candidate(0, cached_tokens=2800, in_flight=30)
    assert choose(Demand(3000, reply_tokens=500), [swamped, Candidate(1)]) == 1


def test_a_slower_endpoint_takes_a_smaller_share():
    running = [0, 0]
    for number in range(80):
        candidates = [Candidate(n, in_flight=running[n], slowness=(1, 3)[n]) for n in range(2)]
        running[choose(Demand(500, reply_tokens=100, tie_breaker=number), candidates)] += 1
    assert 2.5 < running[0] / running[1] < 3.5


def test_ties_are_shared_evenly_and_survive_the_loss_of_another_endpoint():
    def choices(seeds):
        candidates = [Candidate(seed) for seed in seeds]
        return [seeds[choose(Demand(9, tie_breaker=hash((n, 0))), candidates)] for n in range(4000)]

    four, three = choices([11, 222, 3333, 44444]), choices([11, 222, 3333])
    assert max(Counter(four).values()) < 1150
    assert all(old in (new, 44444) for old, new in zip(four, three, strict=True))


def test_a_short_new_prompt_also_goes_where_fewer_requests_have():
    busy, quiet = Candidate(0, recent=120), Candidate(1, recent=100, in_flight=1, queued_tokens=500)
    assert choose(Demand(50, reply_tokens=64), [busy, quiet]) == 1
