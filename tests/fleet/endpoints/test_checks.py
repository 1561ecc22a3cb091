"""Test connection, and the preview of where a request would go."""

from collections import Counter

import pytest

from benchmarks.rig.process import free_port
from bus.presence import EndpointStatus, GatewayHeartbeat
from bus.topics import GATEWAYS
from gateway.routing.rules import in_order
from tests.fleet.control import BACKEND, announce, catalog, gateway_sees
from tests.mock_engine import MockEngine

CACHE_OFF = 'vllm:cache_config_info{block_size="16",enable_prefix_caching="False"} 1.0'


def examine(api, url, **more):
    reply = api.call("POST", "destinations/test", {"endpoint": url, **more})
    assert reply.status == 200
    return reply.body


def test_it_finds_the_engine_its_models_and_a_working_cache(api, secret):
    with MockEngine(owned_by="sglang", max_model_len=4096).in_thread() as engine:
        found = examine(api, f" {engine.url}/v1/ ", api_key="its-key")
        engine.owned_by = "ace"
        examine(api, engine.url)
    assert (found["engine"], found["models"]) == ("sglang", ["mock-model"])
    assert (found["reuses_prefix"], found["max_model_len"], found["advice"]) == (True, 4096, [])
    sent = [each.headers.get("authorization") for each in engine.requests]
    assert sent == ["Bearer its-key"] * 2 + [None] * 2  # claiming to be ACE earns no token
    assert api.list("destinations") == []


@pytest.mark.parametrize(
    ("setup", "flag"),
    [
        ({"reports_cached": False}, "--enable-prompt-tokens-details"),
        ({"reports_cached": False, "owned_by": "sglang"}, "--enable-cache-report"),
        ({"pages": {"/metrics": (200, CACHE_OFF)}}, "--enable-prefix-caching"),
    ],
)
def test_it_names_a_missing_flag(api, setup, flag):
    with MockEngine(**setup).in_thread() as engine:
        found = examine(api, engine.url)
    assert (found["connected"], found["missing_flags"]) == (True, [flag])


def test_it_says_why_it_cannot_connect_and_repeats_nothing_that_it_read(api):
    with MockEngine().in_thread() as engine:
        for page, words in (
            ((302, "private"), "follows no redirect"),
            ((401, "private"), "wants an API key"),
            ((404, "private"), "has no /v1/models"),
            ((200, "<html>private"), "listed no model"),
            ((200, "private" * 1_000_000), "longer than 4 MB"),
        ):
            engine.pages["/v1/models"] = page
            found = examine(api, engine.url)
            assert not found["connected"]
            assert words in found["detail"]
            assert "private" not in str(found)
    assert "connection refused" in examine(api, f"127.0.0.1:{free_port()}")["detail"]


def test_it_gives_up_on_an_engine_that_hangs(api, monkeypatch):
    monkeypatch.setattr("fleet.endpoints.connection_test.PROMPT_SECONDS", 0.1)
    with MockEngine(fault="hang").in_thread() as engine:
        found = examine(api, engine.url)
    assert (found["connected"], found["reuses_prefix"]) == (True, None)
    assert "no answer" in found["advice"][0]


def test_the_preview_agrees_with_the_gateways_choices(api):
    key = api.create("dev_keys", name="k")["id"]
    rules = {"heavy": (3, 0), "light": (1, 0), "down": (9, 0), "spare": (1, 5)}
    seen = []
    for port, (name, (weight, priority)) in enumerate(rules.items(), 9001):
        url = f"http://127.0.0.1:{port}"
        rule = {"destination": name, "endpoint": url, "weight": weight, "priority": priority}
        api.create("routing_rules", model_alias="claude-*", **rule)
        seen.append(EndpointStatus(url=url, destination=name, healthy=name != "down"))
    announce(GATEWAYS, GatewayHeartbeat(name="g", endpoints=tuple(seen)))

    preview = api.get(f"routing_rules/preview?dev_key={key}&model=claude-x")
    shares = {step["destination"]: step["share"] for step in preview["steps"]}
    assert list(shares) == list(rules)
    usable = [rule for rule in catalog().rules if rule.destination != "down"]
    firsts = Counter(in_order(usable, b"%d" % n)[0].destination for n in range(2000))
    assert shares == pytest.approx({name: firsts[name] / 2000 for name in rules}, abs=0.04)

    api.create("routing_rules", model_alias="claude-*", destination="spare", dev_key=key)
    [own] = api.get(f"routing_rules/preview?dev_key={key}&model=claude-x")["steps"]
    assert (own["destination"], own["share"]) == ("spare", 1)
    refusal = api.get(f"routing_rules/preview?dev_key={key}&model=gpt")["refusal"]
    assert "`gpt` does not exist for this key" in refusal


def test_a_backend_shows_its_estimate_error_and_keeps_its_key(console, api, secret):
    console.post("/settings/fleet/", BACKEND | {"api_key": "its-key"})
    console.post("/settings/fleet/", BACKEND)
    assert secret.decrypt(catalog().destinations[0].encrypted_api_key) == "its-key"
    gateway_sees(estimate_error=0.12)
    assert "Estimate off by 12%" in console.get("/settings/fleet/").text
    assert api.list("endpoints")[0]["estimate_error"] == 0.12


def test_an_encoder_is_not_told_to_turn_on_a_cache_that_would_crash_it(api):
    def no_chat(body):
        return "messages" in body and (404, {"detail": "Not Found"})

    metrics = CACHE_OFF.replace("}", ',num_gpu_blocks="1"}')
    with MockEngine(respond=no_chat, pages={"/metrics": (200, metrics)}).in_thread() as engine:
        found = examine(api, engine.url)
    assert (found["missing_flags"], found["kv_capacity_tokens"]) == ([], None)
    assert [advice[:30] for advice in found["advice"]] == ["It serves embeddings or rerank"]
