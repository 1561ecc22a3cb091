"""Stored responses: served by any gateway, to their tenant alone, and readable nowhere else."""

import asyncio
import logging

import openai
import pytest

from gateway.store import store
from gateway.store.entries import Entries
from tests.gateway.apis.replies import chunk, will_say
from tests.gateway.rig import dev_key, prose
from tests.messages import assistant, user
from tests.parts import eventually

KEYS = (dev_key(), dev_key("colleague", 2), dev_key("stranger", 3, tenant="other"))
CLOCK = {"type": "function", "name": "clock", "parameters": {"type": "object"}}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(store, "_PAUSES", store._PAUSES[:5])


@pytest.fixture
async def engine(rig):
    engine = await rig.start(gateways=2)
    await rig.publish(keys=KEYS)
    return engine


async def respond(rig, input="Hi", key="key", via=0, **fields):
    body = {"model": "chat", "input": input, **fields}
    return await rig.post(body, "responses", key=key, via=via)


async def fetch(rig, answer, key="key", via=0):
    return await rig.call("GET", f"/v1/responses/{answer.json['id']}", key, via)


def reference(item):
    return {"type": "item_reference", "id": item["id"]}


async def stored_values(rig):
    names = await rig.link.redis.keys("ace:responses:value:*")
    return await rig.link.redis.mget(names) if names else []


async def test_each_turn_may_follow_at_once_on_another_gateway(rig, engine):
    previous, expected = None, []
    for turn in range(6):
        will_say(engine, f"Answer {turn}")
        options = {"previous_response_id": previous, "stream": turn % 3 == 0}
        answer = await respond(rig, f"Question {turn}", via=turn % 2, **options)
        response = answer.events[-1]["response"] if options["stream"] else answer.json
        assert (response["previous_response_id"], response["store"]) == (previous, True)
        assert engine.requests[-1].body["messages"] == [*expected, user(f"Question {turn}")]
        expected += [user(f"Question {turn}"), assistant(f"Answer {turn}")]
        previous = response["id"]


async def test_a_tool_loop_goes_by_id_and_instructions_are_not_inherited(rig, engine, gpt):
    will_say(engine, thought="Look.", calls=[("a", "clock", {})])
    first = await gpt.responses.create(model="chat", input="When?", instructions="Be brief.")
    assert await gpt.responses.retrieve(first.id) == first
    output = [{"type": "function_call_output", "call_id": "a", "output": "Noon"}]
    turn = {"model": "chat", "input": output, "previous_response_id": first.id}
    counted = await gpt.responses.input_tokens.count(**turn)
    alone = await gpt.responses.input_tokens.count(model="chat", input=output)
    assert (counted.input_tokens > alone.input_tokens, len(engine.requests)) == (True, 1)
    await gpt.responses.create(**turn)
    asked, called, result = engine.requests[-1].body["messages"]
    assert (asked, called["reasoning_content"], result["role"]) == (user("When?"), "Look.", "tool")


async def test_item_references_give_the_prompt_that_the_items_would(rig, engine):
    will_say(engine, "Let me look.", "They want the time.", [("a", "clock", {})])
    items = (await respond(rig, tools=[CLOCK])).json["output"]
    result = {"type": "function_call_output", "call_id": "a", "output": "Noon"}
    await respond(rig, [user("Hi"), *items, result])
    references = [*map(reference, items[:2]), {"id": items[2]["id"]}]
    await respond(rig, [user("Hi"), *references, result], key="colleague", via=1)
    assert engine.requests[2].body["messages"] == engine.requests[1].body["messages"]


async def test_the_items_of_a_stream_that_was_cut_can_be_referred_to(rig, engine):
    engine.script = [chunk({"content": "Hel"})]
    events = (await respond(rig, stream=True)).events
    item = next(event["item"] for event in events if "item" in event)
    await respond(rig, [user("Hi"), reference(item), user("Go on")], via=1)
    assert engine.requests[-1].body["messages"][1] == assistant("Hel")


async def assert_missing(rig, response, key="key"):
    path = f"/v1/responses/{response['id']}"
    answers = await asyncio.gather(
        rig.call("GET", path, key),
        rig.call("DELETE", path, key),
        respond(rig, key=key, previous_response_id=response["id"]),
        respond(rig, [reference(response["output"][0]), user("So?")], key=key),
    )
    assert [answer.status for answer in answers] == [404, 404, 400, 404]
    assert "`previous_response_id`" in answers[2].message
    assert "`input[0]`" in answers[3].message


async def test_only_its_tenant_reaches_a_response_and_deleting_removes_all_of_it(rig, engine):
    answer = await respond(rig)
    await assert_missing(rig, answer.json, "stranger")
    assert (await fetch(rig, answer, "colleague", via=1)).json == answer.json
    deleted = await rig.call("DELETE", f"/v1/responses/{answer.json['id']}", via=1)
    assert deleted.json == {"id": answer.json["id"], "object": "response", "deleted": True}
    await assert_missing(rig, answer.json)
    assert not await stored_values(rig)


@pytest.mark.parametrize("by", ["client", "operator"])
async def test_storing_can_be_turned_off(rig, monkeypatch, by):
    monkeypatch.setenv("ACE_STORED_RESPONSES_MB", "0" if by == "operator" else "")
    await rig.start()
    response = (await respond(rig, store=by != "client")).json
    assert response["store"] is False
    await assert_missing(rig, response)
    assert not await rig.link.redis.keys("ace:responses*")


async def test_neither_the_text_nor_the_id_is_anywhere_in_the_fleet(rig, engine, caplog):
    caplog.set_level(logging.DEBUG, "gateway")
    first = await respond(rig, "My door code is 4711.")
    second = await respond(rig, previous_response_id=first.json["id"], via=1)
    await fetch(rig, second, via=1)
    await respond(rig, previous_response_id=first.json["id"], key="stranger")
    records = await rig.usage(3)
    redis = rig.link.redis
    names = await redis.keys()
    dumps = [await redis.dump(name) or b"" for name in names]
    logged = [vars(record) for record in caplog.records if record.name.startswith("gateway")]
    metrics = [list(gateway.metric_families()) for gateway in rig.gateways]
    values = await stored_values(rig)
    kept = repr([records, names, dumps, values, logged, metrics])
    sent = repr([(each.headers, each.raw) for each in engine.requests])
    assert (len(values), len(logged), "door code" in kept) == (4, 3, False)
    for answer in (first, second):
        token = answer.json["id"].removeprefix("resp_")
        assert token[:12] not in kept + sent + repr(answer.headers)


async def test_a_tenant_that_fills_the_store_pushes_out_only_its_own(rig, monkeypatch):
    monkeypatch.setenv("ACE_STORED_RESPONSES_MB", "0.5")
    await rig.start()
    await rig.publish(keys=KEYS)
    others = await respond(rig, key="stranger")
    flood = [await respond(rig, prose(number, 50_000)) for number in range(20)]
    assert (await respond(rig, "x" * 100_000)).json["store"] is False
    assert (await fetch(rig, flood[0])).status == 404
    assert (await fetch(rig, flood[-1])).status == 200
    assert (await fetch(rig, others, "stranger")).status == 200
    assert (await respond(rig, [reference(flood[0].json["output"][0]), user("So?")])).status == 200
    assert 400_000 < sum(map(len, await stored_values(rig))) <= 1 << 19


async def test_everything_expires_and_use_renews_it(rig, engine):
    answer, redis = await respond(rig), rig.link.redis
    await fetch(rig, answer, via=1)
    names = await redis.keys("ace:responses*")
    assert all([86_000 < await redis.ttl(name) <= 86_400 for name in names])
    for name in names:
        await redis.expire(name, 60)
    await fetch(rig, answer, via=1)
    values = await redis.keys("ace:responses:value:*")
    assert max([await redis.ttl(name) for name in values]) > 86_000


async def test_references_cannot_multiply_into_a_huge_body(rig, engine):
    will_say(engine, "x" * 20_000)
    item = (await respond(rig)).json["output"][0]
    assert (await respond(rig, [reference(item)] * 2000)).status == 413


async def test_a_reply_does_not_wait_for_its_write_but_its_reader_does(rig, engine, monkeypatch):
    add, may_write = Entries.add, asyncio.Event()

    async def late_add(entries, values):
        await may_write.wait()
        await add(entries, values)

    monkeypatch.setattr(Entries, "add", late_add)
    monkeypatch.setattr(store, "_PAUSES", (0, *[0.02] * 500))
    answer = await respond(rig)
    assert (await fetch(rig, answer)).status == 200  # its own gateway still has it
    reader = asyncio.create_task(fetch(rig, answer, via=1))
    await asyncio.sleep(0.05)
    may_write.set()
    assert (await reader).status == 200
    await eventually(lambda: stored_values(rig))


async def test_the_official_client_reads_a_missing_response_as_not_found(gpt):
    with pytest.raises(openai.NotFoundError):
        await gpt.responses.retrieve("resp_unknown")
