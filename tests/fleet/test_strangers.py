"""Pages, REST and the websocket admit the admin, and nobody else."""

import json
import re

import pytest
from django.test import Client
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from fleet.api.urls import router
from fleet.live import consumer
from fleet.pages.urls import urlpatterns
from tests.fleet.control import TOKEN

API_PATHS = [
    *(path for prefix, _, _ in router.registry for path in (prefix, f"{prefix}/1")),
    *("dev_key/skills", "cache/tree", "cache/flush", "deployments/1/restart"),
]
PAGES = [
    "/" + re.sub("<.*?>", "1", str(each.pattern)) for each in urlpatterns if each.name != "login"
]


def socket(server, origin=None, path="/ws/cache", **headers):
    url = f"ws://127.0.0.1:{server.port}{path}"
    return connect(url, origin=origin, additional_headers=headers, proxy=None)


def cookie(console):
    return f"ace_session={console.cookies['ace_session'].value}"


def test_rest_refuses_no_token_a_wrong_one_and_a_dev_key(api):
    for token in (None, "wrong", api.create("dev_keys", name="k")["key"]):
        for path in API_PATHS:
            for method in ("GET", "POST"):
                assert api.call(method, path, token=token).status == 401, (method, path)


def test_every_page_asks_for_a_login(database):
    stranger = Client(headers={"host": "localhost"})
    for path in PAGES:
        for reply in (stranger.get(path), stranger.post(path)):
            assert (reply.status_code, reply.url.split("?")[0]) == (302, "/login/"), path
    assert "do not match" in stranger.post("/login/", {"username": "admin", "password": "x"}).text


def test_a_cookie_changes_nothing_without_the_csrf_token(console):
    console.handler.enforce_csrf_checks = True
    assert console.post("/aliases/new/", {"name": "a"}).status_code == 403
    assert (
        console.post("/api/v1/model_aliases", {"name": "a"}, "application/json").status_code == 403
    )
    assert console.get("/api/v1/model_aliases").json()["results"] == []


def test_pages_allow_only_their_own_scripts(console):
    policy = console.get("/cache/")["Content-Security-Policy"]
    assert policy.startswith("default-src 'self';")
    assert "unsafe" not in policy


def test_the_websocket_admits_the_token_or_a_same_origin_login(server, console):
    for proof in (
        {"Authorization": f"Bearer {TOKEN}"},
        {"origin": server.url, "Cookie": cookie(console)},
    ):
        with socket(server, **proof) as admitted:
            assert json.loads(admitted.recv(30))["type"] == "snapshot"


def test_the_websocket_refuses_everyone_else(server, console, api):
    for attempt in (
        {},
        {"origin": server.url},
        {"origin": server.url, "Cookie": "ace_session=made-up-session-key"},
        {"Cookie": cookie(console)},
        {"origin": "http://127.0.0.1:1", "Cookie": cookie(console)},
        {"Authorization": f"Bearer {api.create('dev_keys', name='k')['key']}"},
        {"path": "/ws/other", "Authorization": f"Bearer {TOKEN}"},
    ):
        with pytest.raises(InvalidStatus, match="403"):
            socket(server, **attempt).close()


def test_signing_out_closes_the_websocket(server, console, monkeypatch):
    monkeypatch.setattr(consumer, "RECHECK_SECONDS", 0.05)
    with socket(server, server.url, Cookie=cookie(console)) as admitted:
        admitted.recv(30)
        console.post("/logout/")
        with pytest.raises(ConnectionClosedError, match="4401"):
            admitted.recv(30)
