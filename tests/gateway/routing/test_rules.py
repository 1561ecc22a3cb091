"""Aliases, weights, priorities and scopes decide which destination a request may use."""

from collections import Counter
from fnmatch import fnmatchcase

from hypothesis import given, settings
from hypothesis import strategies as st

from bus.catalog import Catalog, Destination, Rule
from gateway.routing.rules import RoutingTable, in_order, matches
from tests.gateway.rig import dev_key
from tests.messages import assistant, user


def rule(id, alias="chat", **fields):
    return Rule(id=id, model_alias=alias, destination=f"d{id}", **fields)


def found(rules, model, key=None):
    return [each.id for each in RoutingTable(Catalog(rules=rules)).rules(key or dev_key(), model)]


def test_an_exact_alias_wins_and_then_the_longest_wildcard():
    rules = (rule(1, "*"), rule(2, "claude-*"), rule(3, "claude-*-haiku*"), rule(4, "claude-x"))
    models = ("org/gpt:1", "claude-opus", "claude-3-haiku-1", "claude-x")
    assert [found(rules, model) for model in models] == [[1], [2], [3], [4]]


@given(st.text("ab*", max_size=6), st.text("ab", max_size=6))
@settings(derandomize=True, max_examples=500, deadline=None)
def test_a_wildcard_matches_as_a_shell_would(pattern, name):
    assert matches(pattern, name) == fnmatchcase(name, pattern)


def test_the_narrowest_scope_replaces_the_others():
    rules = (rule(1), rule(2, tenant="acme"), rule(3, dev_key=7), rule(4, "own", tenant="acme"))
    keys = [dev_key(), dev_key(tenant="acme"), dev_key(id=7, tenant="acme")]
    assert [found(rules, "chat", key) for key in keys] == [[1], [2], [3]]
    assert list(RoutingTable(Catalog(rules=rules)).aliases(keys[0])) == ["chat"]


def test_weights_share_out_conversations_and_a_change_moves_few():
    def choices(*weights):
        rules = [rule(id, weight=weight) for id, weight in enumerate(weights)]
        return [in_order(rules, b"%d" % conversation)[0].id for conversation in range(4000)]

    before, after = choices(3, 1, 0), choices(3, 2, 0)
    assert abs(Counter(before)[0] - 3000) < 100
    assert 2 not in before
    assert {(old, new) for old, new in zip(before, after, strict=True) if old != new} == {(0, 1)}


async def two_destinations(rig, *rules):
    await rig.start(engines=2)
    pools = [Destination(name=f"d{n}", endpoints=(e.url,)) for n, e in enumerate(rig.engines)]
    await rig.publish(destinations=tuple(pools), rules=rules)
    return rig.engines


async def test_weights_keep_each_conversation_where_it_is(rig):
    await two_destinations(rig, rule(0), rule(1))
    homes = set()
    for number in range(12):
        opening = user(f"I am {number}.")
        homes.add(home := (await rig.chat(opening)).endpoint)
        assert (await rig.chat(opening, assistant("Hi."), user("So?"))).endpoint == home
    assert len(homes) == 2


async def test_a_later_priority_serves_only_while_the_first_cannot(rig):
    first, fallback = await two_destinations(rig, rule(1, priority=5), rule(0))
    assert {(await rig.chat(user(f"{n}"))).endpoint for n in range(8)} == {first.url}
    await rig.publish(draining=(first.url,))
    assert (await rig.chat()).endpoint == fallback.url
    await rig.publish(draining=())
    assert (await rig.chat()).endpoint == first.url
    await first.stop()
    assert (await rig.chat()).endpoint == fallback.url
