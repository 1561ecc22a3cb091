"""What a request costs, and how budgets and a tenant's limits refuse it."""

import asyncio
import json
import time
from datetime import datetime

import anthropic
import openai
import pytest

from bus.catalog import Prices, Rule, Tenant
from bus.money import NANOS
from bus.spending import DayTotal, StoredSpending, day_of
from bus.topics import STORED_SPENDING
from gateway.limits import budgets
from tests.gateway.rig import dev_key, prose
from tests.messages import user
from tests.parts import eventually

PRICES = {"chat": Prices(input=3 * NANOS, cached=NANOS // 4, output=15 * NANOS)}
ONE_A_REQUEST = {"chat": Prices(output=200_000 * NANOS)}  # the mock's reply has five tokens
HELLO = {"model": "chat", "messages": [user("Hello")]}


def tenant(**limits):
    return Tenant(id=-1, name="default", namespace="default", **limits)


async def store(rig, *totals):
    stored = StoredSpending(day_of(time.time()) - 1, totals=list(totals))
    await rig.link.publish(STORED_SPENDING, [stored])


async def statuses(rig, count, **options):
    return [(await rig.chat(**options)).status for _ in range(count)]


async def test_a_request_costs_its_tokens_at_the_prices_of_its_arrival(rig):
    engine = await rig.start()
    document = user(prose("document", 4000))
    await rig.chat(document)
    await rig.publish(prices=PRICES)
    engine.fault = "hang"
    running = asyncio.create_task(rig.chat(document))
    await eventually(lambda: engine.active)
    await rig.publish(prices={"chat": Prices(NANOS, NANOS, NANOS)})
    engine.resume.set()
    await running
    free, priced = await rig.usage(2)
    uncached, cached = priced.prompt_tokens - priced.cached_tokens, priced.cached_tokens
    assert (free.cost, cached > 900) == (None, True)
    assert priced.cost == uncached * 3000 + cached * 250 + priced.completion_tokens * 15_000
    assert priced.saved == cached * 2750


async def test_no_reply_is_free_but_a_refusal_is(rig):
    engine = await rig.start()
    await rig.publish(prices={"chat": Prices(output=NANOS)})
    engine.fault = "stall"
    async with rig.open(HELLO | {"stream": True}) as response:
        await response.content.readany()
        response.close()
    await rig.usage(1)
    choice = {"index": 0, "delta": {"content": "Hi"}, "finish_reason": "stop"}
    engine.fault, engine.script = None, [f"data: {json.dumps({'choices': [choice]})}\n\n".encode()]
    await rig.chat(stream=True)
    engine.verbatim = json.dumps({"choices": [{"message": {"content": "word " * 800}}]}).encode()
    await rig.chat()
    engine.verbatim, engine.refusal = None, (400, {"error": {"message": "No."}})
    await rig.chat()
    cut_off, stream, whole, refused = await rig.usage(4)
    assert (cut_off.status, cut_off.cost, stream.cost, refused.cost) == (499, 1000, 1000, 0)
    assert 1_000_000 <= whole.cost < 1_050_000


async def test_an_embedding_costs_its_input(rig):
    engine = await rig.start()
    await rig.publish(prices=PRICES)
    engine.verbatim = b'{"data": [], "usage": {"prompt_tokens": 7, "total_tokens": 7}}'
    await rig.post({"model": "chat", "input": "text"}, "embeddings")
    assert [each.cost for each in await rig.usage(1)] == [21_000]


async def test_a_budget_counts_earlier_spending_and_can_be_raised(rig):
    await rig.start(gateways=2)
    await store(rig, DayTotal(1, day_of(time.time()), "gone", 2 * NANOS))
    await rig.publish(prices=ONE_A_REQUEST)
    assert await statuses(rig, 1) == [200]
    await rig.publish(keys=(dev_key(budget=5 * NANOS),))
    assert await statuses(rig, 3) == [200, 200, 429]
    await rig.publish(keys=(dev_key(budget=6 * NANOS),))
    assert await statuses(rig, 2) == [200, 429]
    await rig.add_gateway()
    assert await statuses(rig, 1, via=2) == [429]
    assert (await rig.post(HELLO, "messages/count_tokens")).status == 200


async def test_sdks_do_not_retry_a_spent_budget(rig):
    await rig.start()
    await rig.publish(tenants=(tenant(budget=0),))
    async with openai.AsyncOpenAI(base_url=f"{rig.url}/v1", api_key="key") as client:
        for call in (
            client.chat.completions.create(**HELLO),
            client.responses.create(model="chat", input="Hello", stream=True),
        ):
            with pytest.raises(
                openai.RateLimitError, match="tenant, `default`, has spent"
            ) as error:
                await call
            assert error.value.code == "budget_exceeded"
    async with anthropic.AsyncAnthropic(base_url=rig.url, api_key="key") as client:
        with pytest.raises(anthropic.RateLimitError) as error:
            await client.messages.create(**HELLO, max_tokens=5)
    details = error.value.body["error"]
    assert (details["type"], details["code"]) == ("rate_limit_error", "budget_exceeded")
    assert [each.error_code for each in await rig.usage(3)] == ["budget_exceeded"] * 3


async def test_a_gateway_that_cannot_know_the_spending_says_so(rig, monkeypatch):
    monkeypatch.setattr(budgets, "CONFIRM_SECONDS", 0.05)
    await rig.start()
    await rig.publish(keys=(dev_key(budget=NANOS), dev_key("free", 2)))
    answer = await rig.chat()
    assert answer.json["error"]["code"] == "budget_unconfirmed"
    assert answer.headers["retry-after"] == "1"
    assert await statuses(rig, 1, key="free") == [200]


@pytest.mark.parametrize("limit", [{"rpm": 2}, {"tpm": 1500}, {"budget": 2 * NANOS}])
async def test_a_tenants_limit_binds_its_keys_together(rig, limit):
    await rig.start()
    await store(rig)
    keys = dev_key("a", 1), dev_key("b", 2), dev_key("other", 3, tenant="other")
    await rig.publish(keys=keys, tenants=(tenant(**limit),), prices=ONE_A_REQUEST)
    names = ["a", "b", "a", "b", "other"]
    answers = [await rig.chat(user(prose(n, 4000)), key=key) for n, key in enumerate(names)]
    assert [each.status for each in answers] == [200, 200, 429, 429, 200]
    assert "This key's tenant, `default`," in answers[2].message


async def test_a_key_reaches_only_the_models_that_its_tenant_may(rig):
    await rig.start()
    rules = [Rule(id=n, model_alias=name, destination="pool") for n, name in enumerate("abc")]
    await rig.publish(
        keys=(dev_key(models=("a", "b")),), rules=tuple(rules), tenants=(tenant(models=("b", "c")),)
    )
    assert [card["id"] for card in (await rig.get("/v1/models")).json["data"]] == ["b"]
    assert [(await rig.chat(model=name)).status for name in "abc"] == [404, 200, 404]


async def test_replies_carry_the_tightest_limits_in_their_apis_headers(rig):
    await rig.start()
    assert not [name for name in (await rig.chat()).headers if "ratelimit" in name]
    await rig.publish(keys=(dev_key(rpm=100, tpm=5000),), tenants=(tenant(rpm=2),))
    answer = await rig.chat()
    used = answer.json["usage"]["total_tokens"]
    shown = {n[12:]: value for n, value in answer.headers.items() if n.startswith("x-ratelimit-")}
    assert (shown["limit-requests"], shown["remaining-requests"]) == ("2", "1")
    assert (shown["limit-tokens"], shown["remaining-tokens"]) == ("5000", str(5000 - used))
    assert 0 < int(shown["reset-requests"].removesuffix("s")) <= 60
    for status in (200, 429):
        answer = await rig.post(HELLO | {"max_tokens": 5, "stream": True}, "messages")
        reset = datetime.fromisoformat(answer.headers["anthropic-ratelimit-requests-reset"])
        assert answer.status == status
        assert answer.headers["anthropic-ratelimit-requests-remaining"] == "0"
        assert 0 < reset.timestamp() - time.time() <= 60
