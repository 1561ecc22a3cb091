"""The promises of docs/user/security.md that are not about who may call what."""

import html
import http.client
import ipaddress
import logging
import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from django.urls import resolve

from fleet.access import body_limit
from fleet.models import Destination
from fleet.serializers.checks import ConnectionTestSerializer
from fleet.serializers.destinations import DestinationSerializer
from fleet.serializers.routing import RuleSerializer
from gateway.upstream import ssrf
from tests.fleet.access.test_every_route import ROUTES
from tests.fleet.control import BACKEND, OUTSIDE, TOKEN, every_row, gateway_sees, worker_runs
from tests.fleet.misses.samples import log_request
from tests.mock_engine import MockEngine

BEHIND_A_PROXY = """
from django.core.management import call_command
from django.test import Client

call_command("check", deploy=True, fail_level="WARNING")
browser = Client(headers={"host": "fleet.example.com"})
assert browser.get("/login/").url == "https://fleet.example.com/login/"
page = browser.get("/login/", headers={"x-forwarded-proto": "https"})
assert page.cookies["csrftoken"]["secure"] and "max-age" in page["Strict-Transport-Security"]
assert browser.get("/api/v1/workers").status_code == 401
"""


def test_behind_a_tls_proxy_djangos_deployment_check_is_clean(tmp_path):
    environment = os.environ | {
        "ACE_CONSOLE_URL": " HTTPS://fleet.example.com:443/ ",
        "ACE_SECRET_KEY": bytes(range(32)).hex(),
        "ACE_DATA_DIR": str(tmp_path),
    }
    shell = [sys.executable, "manage.py", "shell", "--no-imports", "-c", BEHIND_A_PROXY]
    checkout = Path(__file__).parents[2]
    ran = subprocess.run(shell, env=environment, cwd=checkout, capture_output=True, text=True)
    assert (ran.returncode, "no issues" in ran.stdout) == (0, True), ran.stderr


def everything_readable(console):
    """The reply to GET on every route, with the id of each table's first row."""
    ids = {rows[0]["id"] for rows in every_row() if rows and "id" in rows[0]}
    paths = {re.sub(r"/1\b", f"/{pk}", path) for path in ROUTES for pk in (1, *ids)}
    replies = {path: console.get(path) for path in paths if "exports" not in path}
    return {path: reply.text for path, reply in replies.items() if reply.status_code == 200}


def test_an_upstream_key_reaches_its_engine_and_nothing_else(api, console, caplog):
    caplog.set_level(logging.DEBUG)
    key = "sk-upstream-0123456789"
    with MockEngine().in_thread() as engine:
        typed = {"endpoint": engine.url, "api_key": key}
        said = [api.call("POST", "destinations/test", typed)]
        assert engine.requests[0].headers["authorization"] == f"Bearer {key}"
        engine.refusal = 401, {"error": {"message": f"Wrong key: {key}"}}
        said.append(console.post("/settings/fleet/test/", typed).text)
    said.append(api.create("destinations", name="gpus", endpoints=[OUTSIDE], api_key=key))
    said.append(api.call("POST", "destinations", {"name": "gpus", "api_key": f"{key}\n2"}))
    said.append(console.post("/settings/fleet/", {"destination": "", "api_key": key}).text)
    encrypted = Destination.objects.get().encrypted_api_key
    shown = str([said, everything_readable(console), caplog.text])
    assert "gpus" in shown
    assert (key in shown, encrypted in shown, key in str(every_row())) == (False, False, False)


def test_a_name_stays_text_on_every_page(api, console):
    name = "<script>alert(1)</script>"
    key = api.create("dev_keys", name=name, tenant=name, models=[name])["id"]
    api.create("routing_rules", **BACKEND | {"destination": name, "model_alias": name}, tenant=name)
    api.create("deployments", name=f"{name}2", model=name, worker=name)
    api.create("api_tokens", name=name)
    api.create("cache/pins", name=name, model_alias=name, tenant=name, messages=[{"role": name}])
    worker_runs(name, f"{name}2", state="failed", detail=name)
    gateway_sees(destination=name, healthy=False, detail=name, advice=name)
    log_request("1", {"dev_key": key, "tenant": name, "model": name, "user_agent": name})
    pages = {
        path: text for path, text in everything_readable(console).items() if "api/" not in path
    }
    assert [path for path, text in pages.items() if name in text] == []
    showing = {resolve(path).url_name for path, text in pages.items() if html.escape(name) in text}
    assert showing >= {
        "pins",
        "pins-edit",
        "keys",
        "rules",
        "deployments-detail",
        "request",
        "audit",
    }


@pytest.mark.parametrize("host", ["169.254.0.7", "0xa9fe0007", "[fe80::7]", "[::ffff:a9fe:7]"])
def test_no_way_of_naming_an_endpoint_takes_a_link_local_one(database, host):
    """Only validation runs here, so nothing could connect even if the guard were broken."""
    url = f"http://{host}:8000"
    for serializer in (
        DestinationSerializer(data={"name": "d", "endpoints": [url]}),
        RuleSerializer(data=BACKEND | {"endpoint": url}),
        ConnectionTestSerializer(data={"endpoint": url}),
    ):
        assert not serializer.is_valid()
        assert "link-local" in str(serializer.errors)


def test_a_connection_test_obeys_the_guard_for_a_name_as_it_resolves(api, monkeypatch):
    """Loopback plays the forbidden address."""
    loopback = frozenset(map(ipaddress.ip_address, ("127.0.0.1", "::1")))
    monkeypatch.setattr(ssrf, "_METADATA_ADDRESSES", loopback)
    with MockEngine().in_thread() as engine:
        typed = {"endpoint": f"localhost:{engine.port}"}
        found = api.call("POST", "destinations/test", typed).body
    assert (found["connected"], "link-local or metadata" in found["detail"]) == (False, True)


def test_an_unauthenticated_endless_body_is_cut_off(server, monkeypatch):
    monkeypatch.setattr(body_limit, "MAX_BYTES", 1000)
    for size, headers, status in ((1001, {}, 413), (2, {"Authorization": f"Bearer {TOKEN}"}, 400)):
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request("POST", "/api/v1/dev_keys", b" " * size, headers)
            assert connection.getresponse().status == status
