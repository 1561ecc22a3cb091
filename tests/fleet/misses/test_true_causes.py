"""Causes as the console tells them, with a real gateway and across restarts of control."""

import json
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from django.conf import settings
from playwright.sync_api import expect
from redis import Redis

from bus.topics import MISS_EVIDENCE
from fleet.live import memory
from fleet.models import SavedState
from fleet.usage.store import store_waiting_usage
from tests.fleet.control import off_loop
from tests.fleet.playground.test_playground import engine, turn
from tests.gateway.rig import prose
from tests.messages import system, user
from tests.parts import wait_for

__all__ = ["engine"]

PROMPT = [system(prose("a confidential rule", 2000)), user("Why?")]


@pytest.fixture
def send(api, engine, gateway_url):
    """Gives a request's record, once it is explained. A stream is stopped at its first line."""
    key = api.create("dev_keys", name="client")

    def call(path, body=None):
        headers = {"Authorization": f"Bearer {key['key']}"}
        try:
            return urlopen(Request(f"{gateway_url}/v1/{path}", body, headers))
        except HTTPError as refusal:
            return refusal

    def send(messages, **fields):
        body = json.dumps({"model": "chat", "messages": messages} | fields).encode()
        with call("chat/completions", body) as reply:
            reply.readline()
        return record_of(api, reply.headers["x-request-id"])

    def key_works():
        with call("models") as reply:
            return reply.status == 200

    wait_for(key_works)
    send.key = key["id"]
    return send


def record_of(api, request_id):
    def stored():
        off_loop(store_waiting_usage)
        reply = api.call("GET", f"requests/{request_id}")
        waiting = reply.status != 200 or (reply.body["miss_reason"] and not reply.body["diagnosis"])
        return not waiting and reply.body

    return wait_for(stored)


def test_stopped_refused_and_compared_requests_say_so_and_bring_no_advice(page, api, engine, send):
    copies = [turn(api, send.key, messages=PROMPT, cache=False)[-1] for _ in range(2)]
    assert send(PROMPT)["miss_reason"] == "first_seen"
    engine.fault = "stall"
    stopped, refused = send(PROMPT, stream=True), send(PROMPT, model="caht")

    page.goto(f"/requests/{stopped['id']}/")
    expect(page.locator(".finding")).to_contain_text("this reply ended early")
    expect(page.locator(".figures")).to_contain_text(f"≈ {stopped['prompt_tokens']}")
    expect(page.locator("main")).not_to_contain_text("flag")
    page.goto(f"/requests/{refused['id']}/")
    expect(page.locator(".notice.error")).to_contain_text("`caht` does not exist for this key")
    page.goto(f"/requests/{copies[1]['request_id']}/")
    expect(page.get_by_role("heading", name="Comparison copy")).to_be_visible()
    assert api.list("miss_causes") == []
    assert api.get(f"usage?dev_key={send.key}")["totals"]["requests"] == 3
    assert api.trees()[engine.url]["prompt_tokens"] < 1.2 * stopped["prompt_tokens"]


def test_the_history_outlasts_control_and_redis_or_says_what_it_lacks(server, background, send):
    def restart(while_stopped=lambda: None):
        server.__exit__()
        with Redis.from_url(settings.REDIS_URL) as redis:
            redis.delete(MISS_EVIDENCE.key)
        while_stopped()
        server.__enter__().start_background()

    assert "does not know" not in send(PROMPT)["diagnosis"]["explanation"]
    restart()
    dated = [system(f"Today is Monday.\n{PROMPT[0]['content']}"), user("How?")]
    assert send(dated)["miss_cause"] == "time_or_id"
    assert "does not know" not in send([user("Something new")])["diagnosis"]["explanation"]
    assert b"confidential" not in bytes(SavedState.objects.get().data)

    restart(lambda: memory.save(memory.load().packed(complete=False)))  # as after a kill
    assert "does not know" in send([user("Another thing")])["diagnosis"]["explanation"]
