"""A cloud's settings in REST, the configuration file and the console: its secrets stay secret."""

import asyncio
import threading
from contextlib import contextmanager

import pytest

from bus.catalog import Catalog
from fleet.clients.bus import fleet_secret
from gateway.endpoints.discovery import addresses
from tests.fleet.control import BACKEND, catalog, every_row
from tests.mock_cloud import KEY, MockCloud

URL = "http://127.0.0.1:9002/openai/deployments/big?api-version=2024-10-21&code=hush-query"
SHOWN = URL.replace("hush-query", "***")
HEADERS = {"X-Team": "hush-header"}


def sent():
    """The query and headers that a gateway would send to the first destination."""
    only = Catalog(destinations=catalog().destinations[:1])
    [address] = addresses(only, (), {}, fleet_secret())
    return address.query, dict(address.headers)


@contextmanager
def running(cloud):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    asyncio.run_coroutine_threadsafe(cloud.__aenter__(), loop).result()
    try:
        yield cloud
    finally:
        asyncio.run_coroutine_threadsafe(cloud.__aexit__(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def test_headers_and_a_querys_secret_reach_only_the_gateway(api, console):
    made = api.create("destinations", name="cloud", endpoints=[URL], headers=HEADERS)
    path, stored = f"destinations/{made['id']}", (URL.partition("?")[2], {"x-team": "hush-header"})
    assert (made["endpoints"], made["has_headers"], "headers" in made) == ([SHOWN], True, False)
    api.patch(path, name="renamed", endpoints=[SHOWN])
    assert sent() == stored
    exported = api.get("configuration")
    assert api.call("POST", "configuration", exported).body["changes"] == []
    exported["destinations"][0] |= {"endpoints": [URL], "headers": HEADERS}
    assert api.call("POST", "configuration", exported).body["changes"] == []
    pages = [console.get(page).text for page in ("/settings/fleet/", f"/{path}/", "/audit/")]
    shown = [api.get(each) for each in ("configuration", "audit_log", "endpoints")]
    assert "hush" not in repr([pages, shown, every_row(), catalog()])
    assert api.patch(path, headers=None)["has_headers"] is False
    assert sent() == (stored[0], {})


def test_an_export_says_which_secrets_another_fleet_lacks(api):
    made = api.create("destinations", name="cloud", endpoints=[URL], headers=HEADERS)
    exported = api.get("configuration")
    api.call("DELETE", f"destinations/{made['id']}")
    headers, query = api.call("POST", "configuration", exported).body["warnings"]
    assert ("needs its headers" in headers, "lacks its secret" in query) == (True, True)


def test_a_rules_endpoint_keeps_its_secret_too(api):
    api.create("routing_rules", **BACKEND | {"endpoint": URL})
    assert (api.list("destinations")[0]["endpoints"], sent()[0]) == ([SHOWN], URL.split("?")[1])


@pytest.mark.parametrize(
    "fields",
    [
        {"headers": {"X-A": "1\r\nHost: elsewhere"}},
        {"headers": {"Connection": "close"}},
        {"headers": {"X-A": None}},
        {"headers": ["X-A: 1"]},
        {"headers": "X-A 1"},
        {"endpoints": [URL, f"{URL}2"]},
    ],
)
def test_bad_headers_and_urls_are_refused(api, fields):
    reply = api.call("POST", "destinations", {"name": "cloud", "endpoints": [URL]} | fields)
    assert (reply.status, reply.body.keys()) == (400, fields.keys())


@pytest.mark.parametrize(("name", "models"), [("gemini", ["models/gemini-3-pro"]), ("azure", [])])
def test_a_connection_test_buys_nothing(api, name, models):
    with running(MockCloud(name)) as cloud:
        found = api.call("POST", "destinations/test", {"endpoint": cloud.url, "api_key": KEY}).body
    assert (found["connected"], found["engine"], found["models"]) == (True, name, models)
    assert not cloud.posts


def test_the_console_adds_a_cloud_behind_a_models_own_engines(api, page):
    api.create("routing_rules", **BACKEND)
    page.goto("/settings/fleet/")
    page.get_by_role("link", name="OpenRouter").click()
    assert page.get_by_label("Endpoint").input_value() == "https://openrouter.ai/api/v1"
    with running(MockCloud("openrouter")) as cloud:
        page.get_by_label("Endpoint").fill(cloud.url)
        page.get_by_label("API key").fill(KEY)
        page.get_by_label("Model Alias").fill("llama")
        page.get_by_label("Overflow after").fill("soon")
        page.get_by_label("Headers").fill("X-Title: Acme: the gateway\n\nX-Team: hush-header\n")
        page.get_by_role("button", name="Test connection").click()
        page.get_by_role("button", name="a/b").click()
        page.get_by_role("button", name="Add backend").click()
        page.get_by_text("Overflow after").wait_for()
        assert "hush" not in page.content()
        page.get_by_label("Overflow after").fill("5")
        page.get_by_role("button", name="Add backend").click()
        page.get_by_text("openrouter is now a fallback of llama.").wait_for()
    rules = [(r["priority"], r["overflow_after_seconds"]) for r in api.list("routing_rules")]
    assert rules == [(0, 5), (1, None)]
    added = catalog().destinations[1]
    assert (added.engine, fleet_secret().decrypt_mapping(added.encrypted_headers)) == (
        "openrouter",
        {"x-title": "Acme: the gateway", "x-team": "hush-header"},
    )


def test_a_comma_in_a_query_string_does_not_begin_another_endpoint(console):
    console.post(
        "/destinations/new/", {"name": "cloud", "endpoints": f"{URL.partition('&')[0]}&tags=a,b"}
    )
    assert sent()[0] == "api-version=2024-10-21&tags=a,b"


def test_the_form_shows_the_shape_of_azures_url(console):
    assert 'placeholder="https://RESOURCE.openai.azure' in console.get("/models/new/azure/").text
