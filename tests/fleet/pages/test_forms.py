"""Forms store what REST would, and keep what was typed when it is wrong."""

import html
import json
import re
import shlex

from django.test import override_settings

from fleet.models import Destination, DevKey, ModelAlias, RoutingRule
from tests.fleet.control import BACKEND, OUTSIDE, catalog, gateway_sees

SECTIONS = ("models", "destinations", "rules", "keys")


def test_every_empty_page_teaches_the_next_step(console):
    for section in (*SECTIONS, "settings/fleet"):
        assert 'class="card empty"' in console.get(f"/{section}/").text, section


def test_an_invalid_form_keeps_its_text_and_shows_the_rest_error(console, api):
    typed = {"name": "gpus", "endpoints": f"{OUTSIDE}\r\nftp://h", "api_key": "upstream-secret"}
    page = html.unescape(console.post("/destinations/new/", typed).text)
    rest = api.call("POST", "destinations", {"name": "gpus", "endpoints": [OUTSIDE, "ftp://h"]})
    assert f"Line 2: {rest.body['endpoints']['1'][0]}" in page
    assert typed["endpoints"] in page
    assert "upstream-secret" not in page
    assert not Destination.objects.exists()


def test_editing_keeps_the_api_key_until_it_is_removed(console):
    typed = {"name": "gpus", "endpoints": f"\r\n{OUTSIDE}/v1\r\n", "kv_capacity_tokens": "1,000"}
    console.post("/destinations/new/", typed | {"api_key": "upstream-secret"})
    path = f"/destinations/{Destination.objects.get().pk}/"
    console.post(path, typed)
    [stored] = catalog().destinations
    assert (stored.endpoints, stored.kv_capacity_tokens) == ((OUTSIDE,), 1000)
    assert stored.encrypted_api_key
    console.post(path, typed | {"forget_key": "on", "kv_capacity_tokens": ""})
    [stored] = catalog().destinations
    assert (stored.encrypted_api_key, stored.kv_capacity_tokens) == ("", None)


def test_deleting_names_what_is_in_the_way(console):
    console.post("/settings/fleet/", BACKEND)
    path = f"/aliases/{ModelAlias.objects.get().pk}/delete/"
    assert "is used by routing rule" in console.post(path).text
    console.post(f"/rules/{RoutingRule.objects.get().pk}/delete/")
    assert "Deleted llama." in console.post(path, follow=True).text
    assert catalog().aliases == ()


def test_pages_say_what_an_engine_cannot_honour(console):
    console.post("/settings/fleet/", BACKEND)
    console.post("/keys/new/", {"name": "reaches it"})
    console.post("/keys/new/", {"name": "does not", "models": "other"})
    gateway_sees(engine="ollama")
    for path in ("/settings/fleet/", f"/destinations/{Destination.objects.get().pk}/", "/keys/"):
        assert console.get(path).text.count("Ollama has no protected tier") == 1, path


def test_snippets_carry_any_alias_intact(console):
    alias = """it's "$(odd)" \\"""
    console.post("/settings/fleet/", BACKEND | {"model_alias": alias})
    with override_settings(GATEWAY_URL="https://gateway.example/v1/"):
        page = console.post("/keys/new/", {"name": "k"}).text
    secret, curl, *clients = map(html.unescape, re.findall(r"<code>(.*?)</code>", page, re.DOTALL))
    words = shlex.split(curl)
    assert words[1] == "https://gateway.example/v1/chat/completions"
    assert f"Authorization: Bearer {secret}" in words
    assert json.loads(words[-1])["model"] == alias
    for python in clients:
        assert {alias, secret} <= set(compile(python, "snippet", "exec").co_consts)
    assert secret not in console.get(f"/keys/{DevKey.objects.get().pk}/").text
