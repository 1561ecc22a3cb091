"""The websocket admits a token or a login from the console's own origin, and nobody else."""

import json

import pytest
from django.test import override_settings
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from fleet.live import consumer
from tests.fleet.control import TOKEN


def socket(server, origin=None, path="/ws/cache", **headers):
    url = f"ws://127.0.0.1:{server.port}{path}"
    return connect(url, origin=origin, additional_headers=headers, proxy=None)


def cookie(console):
    return f"ace_session={console.cookies['ace_session'].value}"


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


def test_behind_a_proxy_the_websocket_admits_the_consoles_public_origin(server, console):
    public = "https://fleet.example.com"
    with override_settings(CSRF_TRUSTED_ORIGINS=[public]):
        with socket(server, public, Cookie=cookie(console)) as admitted:
            assert json.loads(admitted.recv(30))["type"] == "snapshot"
        with pytest.raises(InvalidStatus, match="403"):
            socket(server, f"{public}.example.net", Cookie=cookie(console)).close()
