"""Forms store what REST would, and keep what was typed when it is wrong."""

import html

from fleet.models import Destination, ModelAlias, RoutingRule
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
    assert f"{OUTSIDE}\nftp://h" in page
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
    RoutingRule.objects.all().delete()
    assert "Deleted llama." in console.post(path, follow=True).text
    assert catalog().aliases == ()


def test_pages_say_what_an_engine_cannot_honour(console):
    console.post("/settings/fleet/", BACKEND)
    console.post("/keys/new/", {"name": "reaches it"})
    console.post("/keys/new/", {"name": "does not", "models": "other"})
    gateway_sees(engine="ollama")
    for path in ("/settings/fleet/", f"/destinations/{Destination.objects.get().pk}/", "/keys/"):
        assert console.get(path).text.count("Ollama has no protected tier") == 1, path
