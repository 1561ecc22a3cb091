"""The playground and sample traffic, through a gateway at ACE_GATEWAY_URL."""

import asyncio
import json
from datetime import UTC, datetime
from urllib.request import Request, urlopen

import pytest
import redis
from django.conf import settings
from django.core.management import call_command
from django.test import override_settings

from benchmarks.rig.process import free_port
from bus.topics import GATEWAYS
from fleet.catalog.publish import build_catalog
from fleet.playground import samples
from fleet.playground.script import SHOP, sample_script
from fleet.usage.store import store_waiting_usage
from tests.fleet.control import TOKEN, bus
from tests.mock_engine import MockEngine
from tests.parts import wait_for

MESSAGES = [{"role": "system", "content": SHOP}, {"role": "user", "content": "A zebra?"}]


@pytest.fixture
def engine(api, gateway_url):
    with MockEngine().in_thread() as engine, override_settings(GATEWAY_URL=f"{gateway_url}/v1/"):
        engine.key = api.create("dev_keys", name="k")["id"]
        api.create("routing_rules", model_alias="chat", destination="d", endpoint=engine.url)
        wait_for(lambda: any(e.url == engine.url for g in gateways() for e in g.endpoints), 60)
        yield engine


def gateways():
    return bus(lambda link: link.present(GATEWAYS))


def open_turn(api, key, **fields):
    body = json.dumps({"dev_key": key, "model": "chat", "messages": MESSAGES} | fields).encode()
    url = f"http://127.0.0.1:{api.port}/api/v1/playground/chat"
    return urlopen(Request(url, body, {"Authorization": f"Bearer {TOKEN}"}))


def turn(api, key, **fields):
    with open_turn(api, key, **fields) as reply:
        return [json.loads(line) for line in reply]


def test_a_turn_shows_what_the_cache_did_and_leaves_no_text(api, engine, capsys):
    *words, cold = turn(api, engine.key)
    assert "".join(word["text"] for word in words) == engine.reply
    warm, bare = turn(api, engine.key)[-1], turn(api, engine.key, cache=False)[-1]
    assert [done["cached_tokens"] > 0 for done in (cold, warm, bare)] == [False, True, False]
    assert (warm["endpoint"], warm["ttft_ms"] > 0) == (engine.url, True)

    with redis.Redis.from_url(settings.REDIS_URL) as client:
        streams = [client.xrange(name) for name in client.scan_iter(_type="stream")]
    wait_for(lambda: store_waiting_usage() or len(api.list("requests")) == 3)
    assert api.get(f"requests/{warm['request_id']}")["cached_tokens"] == warm["cached_tokens"]
    assert api.get(f"requests/{bare['request_id']}")["dev_key"] == 0
    for scope in ("", f"dev_key={engine.key}"):
        assert api.get(f"usage?{scope}")["totals"]["requests"] == 2
    call_command("dumpdata", "fleet")
    stored = capsys.readouterr().out + str(streams)
    assert warm["request_id"] in stored
    assert "zebra" not in stored
    assert "mock engine" not in stored


def test_it_streams_and_hanging_up_cancels_the_request(api, engine):
    engine.fault = "stall"
    with open_turn(api, engine.key) as reply:
        assert json.loads(reply.readline())["text"] == "Hello"
    wait_for(lambda: engine.cancelled == 1)


def test_every_failure_ends_the_stream_with_its_cause(api, engine):
    assert "`other` does not exist" in turn(api, engine.key, model="other")[-1]["message"]
    engine.fault = "die"
    assert "stopped mid-reply" in turn(api, engine.key)[-1]["message"]
    with override_settings(GATEWAY_INTERNAL_URL=f"http://127.0.0.1:{free_port()}"):
        assert "No gateway answers" in turn(api, engine.key)[-1]["message"]
    with override_settings(GATEWAY_URL=""):  # control alone, so its own port has no /v1
        assert "is no gateway. Set ACE_GATEWAY_URL" in turn(api, engine.key)[-1]["message"]
    api.call("DELETE", f"dev_keys/{engine.key}")
    body = {"dev_key": engine.key, "model": "chat", "messages": MESSAGES}
    assert list(api.call("POST", "playground/chat", body).body) == ["dev_key"]


def test_sample_traffic_mostly_hits_and_its_stamped_prompts_miss(api, engine, gateway_url):
    asyncio.run(samples.send(gateway_url, build_catalog().keys[0], "chat"))
    run = api.get("playground/samples")
    assert (run["state"], run["sent"]) == ("done", len(sample_script(0, datetime.now(UTC))))
    assert run["cached_tokens"] == sum(each.cached_tokens for each in engine.requests)
    assert run["cached_tokens"] > run["prompt_tokens"] / 2
    assert [each.cached_tokens for each in engine.requests[-3:]] == [0, 0, 0]
    assert max(each.prompt_tokens for each in engine.requests) < 512


def test_sample_traffic_says_what_it_lacks(api):
    assert "Create a dev key" in api.call("POST", "playground/samples", {}).body["dev_key"][0]
    api.create("dev_keys", name="k")
    assert "Add a backend" in api.call("POST", "playground/samples", {}).body["model"][0]
