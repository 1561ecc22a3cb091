"""Pins, through a real gateway, on mock engines that are hosted or outside."""

import threading
from contextlib import ExitStack

import pytest
from django.test import override_settings
from django.utils import timezone
from playwright.sync_api import expect

from bus.cache import Unpin
from bus.presence import EngineStatus, HostedEngine, WorkerHeartbeat
from bus.topics import USAGE, WORKERS
from fleet.deployments.placement import AbsenceTimer
from fleet.live.traffic import traffic
from fleet.models import Pin, PinCopy, Tenant
from fleet.pins import copies, status
from tests.browser import assert_accessible
from tests.fleet.control import BACKEND, ReportingEngine, announce, bus, commands, every_row
from tests.mock_engine import MockEngine, render
from tests.parts import wait_for

HANDBOOK = "Our secret handbook.\nBe kind. " * 10
PIN = {
    "model_alias": "chat",
    "tenant": "acme",
    "messages": [{"role": "system", "content": HANDBOOK}],
}
TOOLS = [{"type": "function", "function": {"name": "z", "description": "a", "parameters": {}}}]
SHARE = 500


class Hosted:
    """Mock engines that a worker announces as ACE's, each with room for SHARE pinned tokens."""

    def __init__(self, stack):
        self._stack = stack
        self.boots = {}

    def join(self):
        engine = self._stack.enter_context(MockEngine(owned_by="ace", respond=_pin).in_thread())
        self.boot(engine, "first")
        return engine

    def boot(self, engine, boot_id):
        self.boots[engine] = boot_id
        engines = tuple(
            HostedEngine(
                name=f"local-{number}",
                deployment="local",
                model="m",
                device="cpu",
                status=EngineStatus(state="ready", url=each.url, boot_id=boot),
            )
            for number, (each, boot) in enumerate(self.boots.items())
        )
        announce(WORKERS, WorkerHeartbeat(name="w", host="h", engines=engines))


def _pin(body):
    if not body.get("ace_cache", {}).get("pin"):
        return None
    if (tokens := len(render(body)) // 4) > SHARE:
        message = f"The pin needs {tokens} tokens, and pins may take {SHARE}."
        return 409, {"error": {"message": message, "code": "pin_refused"}}
    return 200, {"choices": [], "usage": {"prompt_tokens": tokens}, "ace_pinned_tokens": tokens}


def warm_ups(engine):
    return [each for each in engine.requests if "handbook" in str(each.body)]


def holds(engine):
    return [each.body["ace_cache"]["pin"] for each in warm_ups(engine)]


@pytest.fixture
def through_gateway(gateway_url):
    with override_settings(GATEWAY_URL=gateway_url):
        yield


@pytest.fixture
def hosted(through_gateway, api, background):
    api.create("deployments", name="local", model="m", replicas=2, worker="w")
    api.create("routing_rules", model_alias="chat", destination="local")
    with ExitStack() as stack:
        yield Hosted(stack)


def await_healthy(api, count):
    wait_for(lambda: sum(each["healthy"] for each in api.list("endpoints")) == count, 60)


def test_a_pin_is_on_every_engine_again_after_a_restart_and_gone_when_deleted(hosted, api, secret):
    first = hosted.join()
    await_healthy(api, 1)
    pin = api.create("cache/pins", **PIN, tools=TOOLS)
    assert (pin["status"], pin["guaranteed"], pin["tokens"] > 0) == ("pinned", True, True)
    [sent] = warm_ups(first)
    assert (sent.body["messages"][0], str(sent.body["tools"])) == (PIN["messages"][0], str(TOOLS))
    assert sent.body["ace_cache"]["namespace"] == secret.tenant_salt(Tenant.named("acme").namespace)

    second = hosted.join()
    wait_for(lambda: holds(second), 60)
    hosted.boot(first, "second")
    wait_for(lambda: len(holds(first)) == 2, 60)
    path = f"cache/pins/{pin['id']}"
    wait_for(lambda: [each["status"] for each in api.get(path)["endpoints"]] == ["pinned"] * 2)
    assert len(holds(second)) == 1
    assert api.create("cache/pins", **PIN, tools=TOOLS)["id"] == pin["id"]

    assert api.call("DELETE", path).status == 204
    released = {Unpin(name=holds(engine)[-1]["name"]) for engine in (first, second)}
    wait_for(lambda: released <= set(commands()) and not PinCopy.objects.exists())
    assert [each["action"] for each in api.list("audit_log?kind=pin")] == ["deleted", "created"]


def test_what_an_engine_reports_corrects_a_restored_database(hosted, api, monkeypatch):
    monkeypatch.setattr(AbsenceTimer, "GRACE_SECONDS", 0.1)
    engine, reporter = hosted.join(), ReportingEngine()
    await_healthy(api, 1)
    api.create("cache/pins", **PIN)
    reporter.url = engine.url
    reporter.report(whole=True, pins={"from-after-the-backup": 100})
    wait_for(lambda: Unpin(name="from-after-the-backup") in commands() and len(holds(engine)) > 1)
    assert Unpin(name=holds(engine)[0]["name"]) not in commands()


def test_a_pin_past_the_share_is_refused_with_the_numbers_and_the_form_keeps_it(
    hosted, api, console
):
    hosted.join()
    await_healthy(api, 1)
    long = [{"role": "system", "content": HANDBOOK * 10}]
    reply = api.call("POST", "cache/pins", PIN | {"messages": long})
    assert (reply.status, f"pins may take {SHARE}" in reply.body["detail"]) == (409, True)
    page = console.post("/pins/new/", {"model_alias": "chat", "messages": HANDBOOK * 10}).text
    assert f"pins may take {SHARE}" in page
    assert HANDBOOK * 10 in page
    assert api.list("cache/pins") == []


def test_a_lifetime_reaches_the_engine_can_be_changed_and_ends_the_pin(hosted, api):
    engine = hosted.join()
    await_healthy(api, 1)
    path = f"cache/pins/{api.create('cache/pins', **PIN, ttl_seconds=3600)['id']}"
    assert 3000 < holds(engine)[0]["seconds"] <= 3600
    assert api.patch(path, ttl_seconds=None)["expires_at"] is None
    name = holds(engine)[0]["name"]
    wait_for(lambda: holds(engine)[-1] == {"name": name, "seconds": None})
    Pin.objects.update(expires_at=timezone.now())
    wait_for(lambda: Unpin(name=name) in commands())
    assert api.call("GET", path).status == 404
    assert api.list("audit_log?kind=pin")[0]["action"] == "expired"


def test_a_slow_prefill_answers_as_warming_and_a_pin_follows_its_alias(hosted, api, monkeypatch):
    monkeypatch.setattr(status, "MAX_WAIT_SECONDS", 0.2)
    engine = hosted.join()
    await_healthy(api, 1)
    prefilled = threading.Event()
    engine.respond = lambda body: prefilled.wait(60) and _pin(body)
    assert api.create("cache/pins", **PIN)["status"] == "warming"
    [hold] = wait_for(lambda: holds(engine))
    api.call("DELETE", f"routing_rules/{api.list('routing_rules')[0]['id']}")
    wait_for(lambda: PinCopy.objects.filter(pin=None).exists())
    assert Unpin(name=hold["name"]) not in commands()  # the warm-up would pin it again
    prefilled.set()
    wait_for(lambda: Unpin(name=hold["name"]) in commands())
    assert api.list("cache/pins")[0]["status"] == "waiting"


def test_an_outside_engine_is_kept_warm_with_no_guarantee_and_no_usage(
    through_gateway, api, background, monkeypatch
):
    monkeypatch.setattr(copies, "KEEP_WARM_SECONDS", 0.1)
    seen_before = traffic.recent()
    key = api.create("dev_keys", name="k", tenant="acme")["id"]
    with (
        MockEngine(model="its-name").in_thread() as own,
        MockEngine().in_thread() as foreign,
        MockEngine(owned_by="a provider").in_thread() as paid,
        MockEngine(owned_by="system").in_thread() as cloud,
    ):
        rule = {"model_alias": "chat", "destination": "own", "endpoint": own.url}
        api.create("routing_rules", **rule, dev_key=key, upstream_model="its-name")
        rule |= {"destination": "foreign", "endpoint": foreign.url}
        api.create("routing_rules", **rule, tenant="other")
        rule |= {"destination": "paid", "endpoint": paid.url}
        api.create("routing_rules", **rule, dev_key=key, priority=1)
        rule |= {"destination": "cloud", "endpoint": cloud.url}
        api.create("routing_rules", **rule, dev_key=key)
        await_healthy(api, 4)
        pin = api.create("cache/pins", **PIN)
        assert (pin["status"], pin["guaranteed"]) == ("warm", False)
        assert "no guarantee" in pin["detail"]
        wait_for(lambda: len(warm_ups(own)) >= 3)
        assert (warm_ups(own)[1].cached_tokens > 0, warm_ups(foreign), warm_ups(paid)) == (
            True,
            [],
            [],
        )
        assert cloud.requests == []
        assert warm_ups(own)[0].body["model"] == "its-name"
        tree = wait_for(lambda: (found := api.trees().get(own.url)) and found["nodes"] and found)
    assert tree["prompt_tokens"] == 0
    assert bus(lambda link: link.length(USAGE)) == 0
    assert traffic.recent() == seen_before


def test_a_pin_deleted_while_redis_is_down_is_released_once_it_returns(
    fragile_redis, api, background
):
    api.create("model_aliases", name="chat")
    pin = api.create("cache/pins", **PIN)
    copy = PinCopy.objects.create(pin_id=pin["id"], endpoint="http://127.0.0.1:9001")
    fragile_redis.stop()
    assert api.call("DELETE", f"cache/pins/{pin['id']}").body["in_force"] is False
    fragile_redis.start()
    wait_for(lambda: Unpin(name=copy.hold) in commands())


def test_the_text_is_stored_encrypted_and_shown_nowhere(api, console, secret):
    alias = api.create("model_aliases", name="chat")["id"]
    api.create("dev_keys", name="k", tenant="acme")
    typed = {"model_alias": "chat", "messages": "\ufeff" + HANDBOOK.replace("\n", "\r\n")}
    assert console.post("/pins/new/", typed | {"tenant": "acme"}).status_code == 302
    pin = Pin.objects.get()
    assert api.create("cache/pins", **PIN)["id"] == pin.pk  # the browser's CRLF made no other pin
    assert "handbook" in secret.decrypt(pin.encrypted_prefix)
    shown = [api.get(path) for path in ("cache/pins", "audit_log", "configuration")]
    shown += [console.get(path).text for path in ("/pins/", f"/pins/{pin.pk}/")]
    assert "handbook" not in str([shown, every_row()])
    assert f"used by pin {pin.pk}" in api.call("DELETE", f"model_aliases/{alias}").body["detail"]


def test_a_bad_pin_is_refused_by_its_field(api, console):
    api.create("routing_rules", **BACKEND | {"model_alias": "chat"})
    deep = {}
    for _ in range(200):
        deep = {"x": deep}
    for field, bad in (
        ("model_alias", "unknown"),
        ("messages", []),
        ("messages", "text"),
        ("messages", [{"content": "no role"}]),
        ("messages", [{"role": "user", "content": 5}]),
        ("tools", [{"limit": float("nan")}]),
        ("tools", [deep]),
        ("ttl_seconds", 0),
    ):
        reply = api.call("POST", "cache/pins", PIN | {field: bad})
        assert (reply.status, list(reply.body)) == (400, [field]), bad
    path = f"cache/pins/{api.create('cache/pins', **PIN)['id']}"
    assert list(api.call("PATCH", path, {"messages": PIN["messages"]}).body) == ["messages"]
    assert api.patch(path, tenant="acme", name="n")["name"] == "n"
    typed = {"model_alias": "chat", "messages": "Hi", "tools": "[{broken"}
    assert "JSON list" in console.post("/pins/new/", typed).text.partition('class="error"')[2][:80]


@pytest.mark.slow
def test_a_pin_is_made_watched_and_deleted_in_a_browser(hosted, api, page):
    page.goto("/pins/")
    page.get_by_role("link", name="Pin a prompt").click()
    page.get_by_label("Name").fill("<b>Handbook</b>")
    page.get_by_label("Prompt").fill(HANDBOOK)
    assert_accessible(page)
    page.get_by_role("button", name="Create pin").click()
    row = page.get_by_role("row").last
    expect(row).to_contain_text("No engine serves this alias")
    engine = hosted.join()
    expect(row).to_contain_text("On 1 of 1 engine")
    assert warm_ups(engine)[0].body["messages"][0]["content"] == HANDBOOK
    assert_accessible(page)
    page.get_by_role("link", name="<b>Handbook</b>", exact=True).click()
    expect(page.locator("#live")).to_contain_text(engine.url)
    page.get_by_role("link", name="Delete…").click()
    page.get_by_role("button", name="Delete").click()
    expect(page.get_by_text("No pin yet")).to_be_visible()
