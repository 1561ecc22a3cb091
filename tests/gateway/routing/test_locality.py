"""Requests go where their prefix is, and every endpoint works."""

import asyncio
from collections import Counter

import pytest

from bus.catalog import Skills
from tests.gateway.rig import dev_key, prose
from tests.messages import assistant, system, user
from tests.parts import eventually

POLICY = system(prose("policy", 32_000))


async def converse(rig, opening, turns, via=lambda turn: 0):
    """The endpoints that served the turns of one conversation."""
    messages, endpoints = list(opening), []
    for turn in range(turns):
        answer = await rig.chat(*messages, via=via(turn))
        assert answer.status == 200, answer.message
        endpoints.append(answer.endpoint)
        messages += [assistant("I see."), user(f"And then, {turn}?")]
    return endpoints


async def test_conversations_one_after_another_stay_put_and_use_both_engines(rig):
    await rig.start(engines=2)
    served = [await converse(rig, [POLICY, user(f"I am {n}.")], 3) for n in range(6)]
    assert all(len(set(endpoints)) == 1 for endpoints in served)
    assert min(len(engine.requests) for engine in rig.engines) >= 6


@pytest.mark.parametrize("turns", [2, 3])
async def test_earlier_traffic_does_not_keep_a_new_system_prompt_on_one_engine(rig, turns):
    await rig.start(engines=2)
    for number in range(60):
        await rig.chat(user(f"Earlier question {number}"))
    served = [await converse(rig, [POLICY, user(f"I am {n}.")], turns) for n in range(4)]
    assert all(len(set(endpoints)) == 1 for endpoints in served)
    assert len({endpoints[0] for endpoints in served}) == 2


async def test_a_system_prompt_that_one_conversation_used_is_not_copied_for_the_second(rig):
    await rig.start(engines=2)
    first = await converse(rig, [POLICY, user("I am first.")], 8)
    assert await converse(rig, [POLICY, user("I am second.")], 1) == first[:1]


async def test_200_conversations_at_once_spread_and_each_stays(rig):
    await rig.start(engines=4, token_seconds=0.01)
    talks = [converse(rig, [POLICY, user(f"I am {n}.")], 3) for n in range(200)]
    served = await asyncio.gather(*talks)
    assert all(len(set(endpoints)) == 1 for endpoints in served)
    assert min(len(engine.requests) for engine in rig.engines) > 600 / 4 / 2


async def test_questions_about_one_document_meet_it_again(rig):
    await rig.start(engines=4)
    for story in range(3):
        document = prose(story, 20_000)
        answers = [await rig.chat(user(f"{document}\nQuestion {n}?")) for n in range(12)]
        assert len({answer.endpoint for answer in answers}) == 1


async def test_turns_through_different_gateways_reach_one_endpoint(rig):
    await rig.start(engines=4, gateways=5)

    def sent(gateway):
        return sum(len(each.recent) for each in gateway.state.index.endpoints.values())

    total = 0
    for number in range(4):
        messages, endpoints = [POLICY, user(f"I am {number}.")], set()
        for via in range(5):
            endpoints.add((await rig.chat(*messages, via=via)).endpoint)
            messages += [assistant("I see."), user("Go on.")]
            total += 1
            await eventually(lambda total=total: all(sent(each) == total for each in rig.gateways))
        assert len(endpoints) == 1


async def test_a_new_replica_learns_what_was_sent_before_it(rig):
    await rig.start(engines=4)
    openings = [[POLICY, user(f"I am {n}.")] for n in range(16)]
    homes = [(await rig.chat(*opening)).endpoint for opening in openings]
    newcomer = (await rig.add_gateway()).state
    await eventually(lambda: sum(newcomer.index.recent(list(set(homes)))[0]) == 16)
    for opening, home in zip(openings, homes, strict=True):
        assert (await rig.chat(*opening, assistant("Hi."), user("So?"), via=1)).endpoint == home


async def test_a_static_key_follows_its_system_prompt_and_one_without_skills_spreads(rig):
    await rig.start(engines=2)
    static, off = Skills(True, False), Skills(False, False)
    await rig.publish(keys=(dev_key("static", 1, skills=static), dev_key("off", 2, skills=off)))
    followed = [await rig.chat(POLICY, user(f"{n}?"), key="static") for n in range(10)]
    assert len({answer.endpoint for answer in followed}) == 1
    spread = Counter([(await rig.chat(POLICY, user("?"), key="off")).endpoint for _ in range(30)])
    assert len(spread) == 2


async def test_gateways_see_each_others_load(rig):
    await rig.start(engines=2, gateways=2, fault="stall")
    body = {"model": "chat", "messages": [user("Hello")], "stream": True}
    async with rig.open(body) as first:
        busy = first.headers["x-ace-endpoint"]
        await eventually(lambda: rig.gateways[1].state.in_flight.of(busy) == (1, 0))
        async with rig.open(body, via=1) as second:
            assert second.headers["x-ace-endpoint"] != busy
    await eventually(lambda: rig.gateways[1].state.in_flight.of(busy) == (0, 0))
