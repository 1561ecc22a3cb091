"""The console's forms lose no change and make none unasked, on one fleet and one browser."""

import json
import re
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.request import Request, urlopen

import pytest
from playwright.sync_api import expect

from benchmarks.rig.running_fleet import RunningFleet
from tests.browser import assert_accessible, signed_in
from tests.mock_engine import MockEngine
from tests.parts import wait_for

SECRET = re.compile(r"(?:sk-ace|ace-read)-[0-9a-f]{48}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("editing")


@pytest.fixture(scope="module")
def fleet(folder):
    with RunningFleet(folder, "--no-engine", environment={"HF_HUB_OFFLINE": "1"}) as running:
        yield running


@pytest.fixture(scope="module")
def engine():
    with MockEngine().in_thread() as running:
        yield running


@pytest.fixture(scope="module")
def page(fleet):
    with signed_in(fleet.url, fleet.printed("Admin password")) as page:
        yield page


@pytest.fixture(scope="module")
def other_tab(page, fleet):
    context = page.context.browser.new_context(
        base_url=fleet.url, storage_state=page.context.storage_state()
    )
    return context.new_page()


def route(fleet, name, url, **rule):
    return fleet.admin(
        "routing_rules", {"model_alias": name, "destination": name, "endpoint": url} | rule
    )


def named(fleet, path, name, by="name"):
    return [each for each in fleet.admin(path)["results"] if each[by] == name]


def one(fleet, path, name, by="name"):
    [found] = named(fleet, path, name, by)
    return found


def send(page, button, path=None, **typed):
    """Fills in the inputs, by name, and presses the button."""
    if path:
        page.goto(path)
    for name, text in typed.items():
        field = page.locator(f"main [name={name}]:not([type=checkbox], button)")
        is_select = field.evaluate("field => field.tagName") == "SELECT"
        (field.select_option if is_select else field.fill)(text)
    with page.expect_navigation():
        page.get_by_role("button", name=button).click()


def says(page, text):
    expect(page.locator("main")).to_contain_text(text)


def chat(fleet, key, model, **fields):
    body = {"model": model, "messages": [{"role": "user", "content": "Hi."}], **fields}
    headers = {"Authorization": f"Bearer {key}"}
    with urlopen(
        Request(f"{fleet.url}/v1/chat/completions", json.dumps(body).encode(), headers)
    ) as reply:
        return reply.read()


def test_what_refers_to_an_object_follows_it_and_the_page_says_so_first(page, fleet, engine):
    rule = route(fleet, "before", engine.url)
    key = fleet.admin("dev_keys", {"name": "limited", "models": ["before"]})
    fleet.admin("dev_keys", {"name": "wild", "models": ["bef*"]})
    alias = one(fleet, "model_aliases", "before")["id"]
    send(page, "Save", f"/aliases/{alias}/", name="after")
    says(page, "These keys follow the new name: “limited”.")
    says(page, "as their wildcards miss it now: “wild”.")
    says(page, "They will get 404.")
    assert_accessible(page)
    assert not named(fleet, "model_aliases", "after")
    send(page, "Save anyway")
    assert fleet.admin(f"dev_keys/{key['id']}")["models"] == ["after"]

    route(fleet, "own", engine.url, tenant="default", dev_key=key["id"])
    send(page, "Save", f"/keys/{key['id']}/", tenant="elsewhere")
    says(page, "follows it to the new tenant")
    send(page, "Save anyway")
    assert one(fleet, "routing_rules", "own", "destination")["tenant"] == "elsewhere"

    page.goto(f"/aliases/{alias}/delete/")
    says(page, "Cannot delete after")
    expect(page.get_by_role("button", name="Delete")).to_have_count(0)
    page.goto(f"/rules/{rule['id']}/delete/")
    says(page, "They will get 404. Keys affected:")
    route(fleet, "after", engine.url, destination="spare", priority=1)
    send(page, "Delete")  # what it would do has changed since the page was opened
    says(page, "They will go to “spare”.")
    send(page, "Delete")
    says(page, "Deleted routing rule")


def test_a_renamed_destination_is_not_drained_while_a_request_runs(page, fleet):
    with ThreadPoolExecutor(1) as client, MockEngine(fault="stall").in_thread() as slow:
        route(fleet, "slow", slow.url)
        endpoint = one(fleet, "endpoints", slow.url, "url")["id"]
        wait_for(lambda: fleet.admin(f"endpoints/{endpoint}")["healthy"])
        client.submit(chat, fleet, fleet.key, "slow", stream=True)
        wait_for(lambda: slow.active)
        fleet.admin(f"endpoints/{endpoint}", {"draining": True}, "PATCH")
        send(
            page, "Save", f"/destinations/{one(fleet, 'destinations', 'slow')['id']}/", name="moved"
        )
        wait_for(lambda: fleet.admin(f"endpoints/{endpoint}")["healthy"])
        page.goto("/settings/fleet/")
        expect(page.locator(".state.draining")).to_have_count(1)
    expect(page.locator(".state.drained")).to_have_count(1)


def test_create_only_creates(page, fleet, engine):
    route(fleet, "gpus", engine.url, upstream_model=engine.model, priority=5, weight=3)
    destination = one(fleet, "destinations", "gpus")["id"]
    fleet.admin(f"destinations/{destination}", {"api_key": "first"}, "PATCH")
    backend = {"destination": "gpus", "model_alias": "gpus"}
    send(page, "Create", "/rules/new/", **backend, upstream_model=engine.model, weight="9")
    says(page, "which already exists")
    with MockEngine(model="another").in_thread() as other:
        send(
            page, "Add backend", "/settings/fleet/", **backend, endpoint=other.url, api_key="second"
        )
        says(page, "has another API key")
        send(page, "Add backend")
        says(page, f"but {other.url} serves “another”")
        send(page, "Add backend", model_alias="qwen")
        says(page, "If this is another model, choose another name.")
        other.model = engine.model
        send(page, "Add backend", model_alias="gpus")
        assert fleet.admin(f"destinations/{destination}")["endpoints"] == [engine.url, other.url]
    rule = one(fleet, "routing_rules", "gpus", "destination")
    assert (rule["priority"], rule["weight"]) == (5, 3)

    fleet.admin(f"routing_rules/{rule['id']}", {"priority": 0}, "PATCH")
    send(page, "Create", "/deployments/new/", name="second", model="org/m", model_alias="gpus")
    says(page, "They will be split between “gpus” as mock-model (75%) and “second” (25%).")
    assert not named(fleet, "deployments", "second")


def test_a_pin_keeps_its_lifetime(page, fleet, engine):
    route(fleet, "pinned", engine.url)
    message = json.dumps({"role": "system", "content": "Be brief."})
    send(page, "Create", "/pins/new/", model_alias="pinned", messages=message, ttl_seconds="3,6k")
    pin = one(fleet, "cache/pins", "pinned", "model_alias")
    send(page, "Create", "/pins/new/", model_alias="pinned", messages="Be brief.")
    says(page, "already pinned")
    send(page, "Save", f"/pins/{pin['id']}/", name="brief")
    assert one(fleet, "cache/pins", "brief")["expires_at"] == pin["expires_at"]
    page.goto(f"/pins/{pin['id']}/")
    page.get_by_label("Renew").check()
    send(page, "Save")
    assert one(fleet, "cache/pins", "brief")["expires_at"] > pin["expires_at"]
    again = fleet.admin("cache/pins", {"model_alias": "pinned", "messages": [json.loads(message)]})
    assert (again["id"], again["ttl_seconds"]) == (pin["id"], 3600)


def test_an_old_form_undoes_nothing(page, other_tab, fleet):
    key = fleet.admin("dev_keys", {"name": "stale", "tpm": 10})["id"]
    page.goto(f"/keys/{key}/")
    send(other_tab, "Save", f"/keys/{key}/", rpm="60", tpm="20", expires_at="2999-01-01T00:00")
    send(page, "Save", name="fresh", tpm="30")
    says(page, "changed to “20” after you opened the page. Yours is “30”.")
    expect(page.get_by_label("Requests per minute")).to_have_value("60")
    assert fleet.admin(f"dev_keys/{key}")["name"] == "stale"
    send(page, "Save")
    saved = one(fleet, "dev_keys", "fresh")
    assert (saved["rpm"], saved["tpm"], saved["expires_at"][:4]) == (60, 30, "2999")


def test_an_old_form_replaces_no_newer_secret(page, other_tab, fleet, engine):
    body = {"name": "rotated", "endpoints": [engine.url], "api_key": "first"}
    pk = fleet.admin("destinations", body)["id"]
    page.goto(f"/destinations/{pk}/")
    send(other_tab, "Save", f"/destinations/{pk}/", api_key="second")
    send(page, "Save", api_key="stale")
    says(page, "this secret was changed after you opened the page")
    fleet.admin(f"destinations/{pk}", {"api_key": "third"}, "PATCH")
    page.get_by_label("Remove the stored key").check()
    send(page, "Save")
    says(page, "this secret was changed after you opened the page")
    assert fleet.admin(f"destinations/{pk}")["has_api_key"]
    send(page, "Save")
    assert not fleet.admin(f"destinations/{pk}")["has_api_key"]


def test_a_stopped_deployment_stays_stopped_and_starts_as_it_was(page, other_tab, fleet):
    body = {"name": "idle", "model": "org/m", "replicas": 3, "worker": "absent"}
    pk = fleet.admin("deployments", body | {"options": {"dtype": "float32"}})["id"]
    page.goto(f"/deployments/{pk}/")
    send(other_tab, "Stop", f"/deployments/{pk}/engines/")
    send(page, "Save", kv_tokens="4k")
    saved = one(fleet, "deployments", "idle")
    assert (saved["replicas"], saved["worker"]) == (0, "absent")
    assert saved["options"] == {"dtype": "float32", "kv_tokens": 4000}
    page.goto(f"/deployments/{pk}/engines/")
    send(other_tab, "Start")
    send(page, "Scale", replicas="2")
    says(page, "changed to “3” after you opened the page")
    assert one(fleet, "deployments", "idle")["replicas"] == 3


def test_stopping_a_deployment_that_a_model_uses_says_what_will_happen(page, fleet, engine):
    body = {"name": "busy", "model": "org/m", "worker": "absent"}
    path = f"/deployments/{fleet.admin('deployments', body)['id']}/"
    fleet.admin("routing_rules", {"model_alias": "busy", "destination": "busy"})
    send(page, "Save", path, replicas="0")
    says(page, "They will fail, as only a stopped deployment is left.")
    spare = route(fleet, "busy", engine.url, destination="standby", priority=-1)
    send(page, "Scale", f"{path}engines/", replicas="0")
    says(page, "no longer be there as a fallback for “busy”")
    fleet.admin(f"routing_rules/{spare['id']}", {"priority": 1}, "PATCH")
    send(page, "Stop", f"{path}engines/")
    says(page, "They will go to “standby”.")
    assert_accessible(page)
    assert one(fleet, "deployments", "busy")["replicas"] == 1
    send(page, "Stop")
    assert one(fleet, "deployments", "busy")["replicas"] == 0
    page.goto(f"/rules/{spare['id']}/delete/")
    says(page, "only a stopped deployment is left")


def test_a_form_whose_object_was_deleted_keeps_what_was_typed(page, other_tab, fleet):
    key = fleet.admin("dev_keys", {"name": "doomed", "tpm": 10})["id"]
    page.goto(f"/keys/{key}/")
    other_tab.goto(f"/keys/{key}/delete/")
    fleet.admin(f"dev_keys/{key}", method="DELETE")
    send(other_tab, "Revoke")
    says(other_tab, "had already been revoked")
    send(page, "Save", rpm="77")
    says(page, "was revoked after you opened the page")
    assert not named(fleet, "dev_keys", "doomed")
    send(page, "Create")
    saved = one(fleet, "dev_keys", "doomed")
    assert (saved["rpm"], saved["tpm"]) == (77, 10)


def test_a_form_outlives_its_login(page, fleet, engine):
    context = page.context.browser.new_context(base_url=fleet.url)
    tab, other = context.new_page(), context.new_page()
    login = {"username": "admin", "password": fleet.printed("Admin password")}
    send(tab, "Sign in", "/settings/fleet/", **login)
    tab.get_by_label("API key").fill("typed-secret")
    context.clear_cookies(name="ace_session")
    says(tab, "Your login has ended")  # this page polls, and would otherwise reload
    send(tab, "Add backend", destination="late", model_alias="late", endpoint=engine.url)
    send(tab, "Sign in", **login)
    says(tab, "Your login had ended when you sent this form.")
    assert "typed-secret" not in tab.content()
    assert not named(fleet, "destinations", "late")
    send(tab, "Add backend")
    destination = one(fleet, "destinations", "late")
    assert destination["has_api_key"]

    tab.goto(f"/destinations/{destination['id']}/")
    send(other, "Sign out", "/keys/")
    send(other, "Sign in", **login)
    fleet.admin(f"destinations/{destination['id']}", {"max_in_flight": 3}, "PATCH")
    send(tab, "Save", name="later")
    says(tab, "Your login had ended")
    send(tab, "Save")
    assert one(fleet, "destinations", "later")["max_in_flight"] == 3
    context.close()


def test_a_second_submit_does_nothing_twice_and_shows_the_same_secret(page, fleet, folder):
    send(page, "Create", "/keys/new/", name="once")
    first = SECRET.search(page.content())[0]
    page.reload()
    assert SECRET.search(page.content())[0] == first
    key = one(fleet, "dev_keys", "once")["id"]

    def lose_the_first_reply(request):
        """The server has acted, and the browser sends the form again."""
        if request.request.method == "POST":
            request.fetch()
            time.sleep(0.3)
        request.continue_()

    shown = [first]
    for path, name in ((f"/keys/{key}/rotate/", None), ("/tokens/new/", "once")):
        page.goto(path)
        if name:
            page.get_by_label("Name").fill(name)
        page.route(f"**{path}", lose_the_first_reply)
        page.get_by_role("button", name=re.compile("Rotate|Create")).dblclick()
        says(page, "is ready")
        page.unroute(f"**{path}")
        shown.append(SECRET.search(page.content())[0])
    assert one(fleet, "dev_keys", "once")["hint"].endswith(shown[1][-4:])
    token = one(fleet, "api_tokens", "once")
    assert token["hint"].endswith(shown[2][-4:])
    with closing(sqlite3.connect(next(folder.rglob("fleet.sqlite3")))) as database:
        stored = "".join(database.iterdump())
    assert [secret for secret in shown if secret in stored] == []
    fleet.admin(f"api_tokens/{token['id']}", method="DELETE")
    page.reload()
    says(page, "cannot be shown any more")


def test_submits_that_arrive_together_make_one_key(page, fleet):
    page.goto("/keys/new/")
    page.get_by_label("Name").fill("together")
    pages = page.locator("main form").evaluate(
        """form => Promise.all([1, 2, 3].map(
            async () => (await fetch("", {method: "POST", body: new FormData(form)})).text()))"""
    )
    [secret] = {SECRET.search(each)[0] for each in pages}
    assert one(fleet, "dev_keys", "together")["hint"].endswith(secret[-4:])


def test_a_form_with_an_error_keeps_its_secret_without_showing_it(page, fleet):
    typed = {"destination": "keyed", "model_alias": "keyed", "api_key": "upstream-secret"}
    send(page, "Add backend", "/settings/fleet/", **typed, endpoint="not a url")
    assert "upstream-secret" not in page.content()
    with MockEngine().in_thread() as keyed:
        page.get_by_label("Endpoint", exact=True).fill(keyed.url)
        page.get_by_role("button", name="Test connection").click()
        wait_for(lambda: keyed.requests)
        send(page, "Add backend")
        wait_for(lambda: one(fleet, "endpoints", keyed.url, "url")["healthy"])
        chat(fleet, fleet.key, "keyed")
    assert {each.headers["authorization"] for each in keyed.requests} == {"Bearer upstream-secret"}


def test_numbers_are_read_as_people_type_them(page, fleet, engine):
    send(page, "Save", "/settings/usage/", price_per_million_tokens="0,1")
    assert fleet.admin("usage/settings")["price_per_million_tokens"] == 0.1
    rule = route(fleet, "counted", engine.url, priority=7)["id"]
    send(page, "Save", f"/rules/{rule}/", priority="", weight="4.000")
    says(page, "“4.000” may mean 4 or 4000.")
    send(page, "Save", weight="1,5k")
    saved = fleet.admin(f"routing_rules/{rule}")
    assert (saved["priority"], saved["weight"]) == (0, 1500)


def test_what_cannot_work_is_named_before_it_is_saved(page, fleet, engine):
    route(fleet, "chat", engine.url)
    fleet.new_key("acme")
    typed = {"name": "typos", "tenant": "acmee", "models": "caht", "expires_at": "2020-01-01T00:00"}
    send(page, "Create", "/keys/new/", **typed)
    for said in ("Did you mean “acme”?", "Did you mean “chat”?", "is in the past"):
        says(page, said)
    assert_accessible(page)
    assert not named(fleet, "dev_keys", "typos")
    page.get_by_role("checkbox", name="chat").check()
    send(page, "Create", tenant="acme", models="", expires_at="")
    assert one(fleet, "dev_keys", "typos")["models"] == ["chat"]

    wait_for(lambda: one(fleet, "endpoints", "chat", "destination")["healthy"])
    send(page, "Create", "/rules/new/", model_alias="caht", destination="chat", upstream_model="x")
    says(page, "Did you mean “chat”?")
    says(page, "It does not list the model “x”")

    send(page, "Create", "/aliases/new/", name="Chat")
    says(page, "Did you mean “chat”?")
    backend = {"destination": "slip", "model_alias": "slip", "endpoint": engine.url}
    send(page, "Add backend", "/models/new/", **backend, upstream_model="mock-modle")
    says(page, "does not list the model “mock-modle”")

    send(page, "Create", "/deployments/new/", name="tiny", model="org/m", kv_tokens="4")
    says(page, "For 4,000, write 4k.")
    expect(page.get_by_role("combobox", name="Worker")).to_contain_text("local")


def test_a_name_signs_in_in_any_case(page, fleet):
    password = " a long enough password "
    send(page, "Create", "/people/new/", username="not valid", password=password)
    send(page, "Create", username="Ríta")
    visitor = page.context.browser.new_page(base_url=fleet.url)
    visitor.goto("/login/")
    visitor.get_by_label("Username").fill("rÍta")
    visitor.get_by_label("Password").fill(password)
    visitor.get_by_role("button", name="Sign in").click()
    expect(visitor.get_by_role("link", name="Ríta")).to_be_visible()
