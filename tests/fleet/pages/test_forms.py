"""Forms store what REST would, and keep what was typed when it is wrong."""

import html

from django.db.models.signals import post_init

from fleet.models import Destination, DevKey, ModelAlias, RoutingRule, Tenant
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


def test_only_the_consoles_own_pages_leave_a_draft(console):
    key = f"/keys/{DevKey.issue(name='k', tenant=Tenant.named('t')).pk}/"
    console.handler.enforce_csrf_checks = True
    for page, status in (("http://elsewhere.example/", 403), (f"http://localhost{key}", 302)):
        sent = console.post(key, {"name": "unsent name"}, headers={"referer": page})
        assert sent.status_code == status
        assert ("unsent name" in console.get(key).text) == (status == 302)
    assert "unsent name" not in console.get(key).text
    assert DevKey.objects.get().name == "k"


def test_a_button_pressed_after_the_login_ended_returns_to_its_page(console):
    console.logout()
    page = "http://localhost/deployments/1/engines/"
    assert console.post("/deployments/1/restart/", headers={"referer": page}).url == page


def test_saving_a_key_builds_no_other_key(console, api):
    keys = [api.create("dev_keys", name=f"k{n}", models=["chat"])["id"] for n in range(3)]
    built = set()

    def note(instance, **signal):
        built.add(instance.pk)

    post_init.connect(note, DevKey)  # a weak reference, so it ends with the test
    console.post(f"/keys/{keys[0]}/", {"name": "renamed", "models": "chat"})
    console.post(f"/keys/{keys[0]}/skills/", {"skill": "prefix_kv_cache"})
    api.patch(f"dev_keys/{keys[0]}", rpm=5)
    assert built - {None} == {keys[0]}
    assert [(key.name, key.models) for key in catalog().keys[:2]] == [
        ("renamed", ("chat",)),
        ("k1", ("chat",)),
    ]
    logged = [entry["after"] for entry in api.list("audit_log?kind=dev_key&name=renamed")]
    assert logged == [{"rpm": 5}, {"prefix_kv_cache": False}, {"name": "renamed"}]


def test_a_list_may_be_typed_with_commas(console, api):
    for name in ("chat", "code", "big, slow"):
        api.create("model_aliases", name=name)
    console.post("/keys/new/", {"name": "k", "models": ["big, slow", "chat, code;"]})
    assert DevKey.objects.get().models == ["big, slow", "chat", "code"]
