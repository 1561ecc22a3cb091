"""Metrics, log lines and trace context."""

import logging

import pytest
from prometheus_client.parser import text_string_to_metric_families

from bus.catalog import Rule
from bus.secret import credential_digest
from bus.usage import UsageRecord
from gateway.telemetry.counters import MAX_ROUTES, OTHER, Counters
from tests.gateway.rig import prose
from tests.messages import user

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
PARENT = f"00-{TRACE_ID}-00f067aa0ba902b7-01"
CHAT = {"model": "chat", "messages": [user("a private question")]}


async def scrape(rig):
    """A function that sums the samples with a name and labels."""
    await rig.publish(token_digests=(credential_digest("token"),))
    page = (await rig.get("/metrics", "token")).body.decode()
    samples = [each for family in text_string_to_metric_families(page) for each in family.samples]

    def total(name, **labels):
        named = (each for each in samples if each.name == f"ace_gateway_{name}")
        return sum(each.value for each in named if labels.items() <= each.labels.items())

    return page, total


async def test_metrics_need_an_api_token(rig):
    await rig.start()
    await rig.publish(token_digests=(credential_digest("token"),))
    statuses = [(await rig.get("/metrics", key)).status for key in ("token", "key", "")]
    assert statuses == [200, 401, 401]


async def test_metrics_agree_with_the_replies(rig):
    await rig.start(engines=2)
    await rig.publish(draining=(rig.engines[0].url,))
    usages = [(await rig.chat(user(prose(1, 2000)))).json["usage"] for _ in range(3)]
    await rig.chat(key="stranger")
    _, total = await scrape(rig)
    route = {"model_alias": "chat", "destination": "pool"}
    assert total("requests_total", **route, api="chat/completions", status="200") == 3
    assert total("requests_total", status="401") == 1
    assert total("prompt_tokens_total", **route) == sum(each["prompt_tokens"] for each in usages)
    cached = sum(each["prompt_tokens_details"]["cached_tokens"] for each in usages)
    assert total("cached_tokens_total") == cached > 0
    assert total("first_token_seconds_bucket", le="+Inf") == total("duration_seconds_count") == 3
    assert [total("endpoints", state=each) for each in ("up", "down", "draining")] == [1, 0, 1]


async def test_no_client_chooses_a_label(rig):
    await rig.start()
    await rig.publish(rules=(Rule(id=1, model_alias='say "hi"\n*', destination="pool"),))
    await rig.chat(model='say "hi"\nmine')
    await rig.chat(model="mine")
    await rig.get("/v1/mine")
    page, total = await scrape(rig)
    assert "mine" not in page
    assert (total("requests_total", model_alias='say "hi"\n*'), total("requests_total")) == (1, 3)


def test_aliases_past_the_limit_are_counted_together():
    counters, fields = (
        Counters(),
        {"request_id": "", "at": 0, "dev_key": 1, "tenant": "", "model": ""},
    )
    for number in range(MAX_ROUTES + 50):
        counters.add(UsageRecord(**fields, api="messages", status=200, model_alias=str(number)))
    assert len(counters.routes) == MAX_ROUTES + 1
    assert counters.routes[OTHER].requests == {("messages", 200): 50}


async def test_log_lines_carry_the_request_id_and_no_text(rig, caplog):
    caplog.set_level(logging.INFO, "gateway")
    await rig.start(refusal=(500, {"error": {"message": "choked on a private question"}}))
    answer = await rig.post(CHAT, headers={"traceparent": PARENT})
    failed_try, ending = (each for each in caplog.records if each.name.startswith("gateway"))
    assert failed_try.request_id == ending.request_id == answer.headers["x-request-id"]
    assert (ending.levelname, ending.status, ending.trace_id) == ("WARNING", 500, TRACE_ID)
    assert "private" not in str([vars(failed_try), vars(ending)])


@pytest.mark.parametrize(
    ("sent", "passed"),
    [
        ({"traceparent": PARENT, "tracestate": "a=1,b=2"}, ["traceparent", "tracestate"]),
        ({"traceparent": PARENT, "tracestate": "a=" + "1" * 600}, ["traceparent"]),
        ({"traceparent": PARENT.replace(TRACE_ID, "0" * 32), "tracestate": "a=1"}, []),
        ({"traceparent": PARENT + " and more"}, []),
    ],
)
async def test_a_well_formed_trace_context_is_passed_on(rig, sent, passed):
    engine = await rig.start()
    await rig.post(CHAT, headers=sent)
    arrived = {name: value for name, value in engine.requests[0].headers.items() if name in sent}
    assert arrived == {name: sent[name] for name in passed}
