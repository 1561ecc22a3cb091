"""The model page, endpoint status, stale pages and the API's samples, on one fleet and browser."""

import json
import os
import re
import subprocess
from contextlib import ExitStack
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from playwright.sync_api import expect

from ace_fleet.launch.redis_server import find_redis_server
from benchmarks.rig.running_fleet import RunningFleet
from tests.browser import assert_accessible, signed_in
from tests.mock_engine import MockEngine
from tests.parts import RedisServer, wait_for

EXPECTED = re.compile("404|DISCONNECTED|^htmx:")  # what a browser logs when a poll fails
SYSTEM = {"role": "system", "content": "You know trees. " * 40}


@pytest.fixture(scope="module")
def redis():
    with RedisServer(find_redis_server()) as server:
        yield server


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, redis):
    folder = tmp_path_factory.mktemp("console")
    with RunningFleet(folder, "--no-engine", environment={"REDIS_URL": redis.url}) as running:
        yield running


@pytest.fixture(scope="module")
def new_engine():
    """Makes engines that, like vLLM, answer 404 to any model but their own."""

    def make(**settings):
        engine = MockEngine(**settings)
        unknown = 404, {"error": {"message": "The model does not exist."}}
        engine.respond = lambda body: None if body["model"] == engine.model else unknown
        return engines.enter_context(engine.in_thread())

    with ExitStack() as engines:
        yield make


@pytest.fixture(scope="module")
def page(fleet):
    with signed_in(fleet.url, fleet.printed("Admin password")) as page:
        yield page


@pytest.fixture(scope="module")
def live(fleet, new_engine):
    """A model that is serving, and has had a request."""
    route(fleet, "live", new_engine())
    wait_for(lambda: chat(fleet, "live") == 200)
    return "live"


def route(fleet, name, engine, **rule):
    body = {"model_alias": name, "destination": name, "endpoint": engine.url}
    return fleet.admin("routing_rules", body | rule)


def send(url, secret, body, method="POST"):
    headers = {"Authorization": f"Bearer {secret}"}
    try:
        with urlopen(Request(url, json.dumps(body).encode(), headers, method=method)) as reply:
            return reply.status, reply.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()


def chat(fleet, model, key=None):
    body = {"model": model, "messages": [SYSTEM, {"role": "user", "content": "Hello"}]}
    return send(f"{fleet.url}/v1/chat/completions", key or fleet.key, body)[0]


def follow(page, name):
    page.get_by_role("link", name=name).first.click()


def press(page, name):
    page.get_by_role("button", name=name).first.click()


def status(page):
    return page.locator(".figures .state")


def test_a_model_is_added_and_changed_from_its_own_page(fleet, page, new_engine):
    first, spare = new_engine(), new_engine()
    follow(page, "Add a model")
    follow(page, "Add your engine")
    page.get_by_label("Name").fill("gpus")
    page.get_by_label("Endpoint").fill(first.url)
    page.get_by_label("Model Alias").fill("acme/llama <8b>")
    press(page, "Add backend")
    expect(page.get_by_role("heading", level=1)).to_have_text("acme/llama <8b>")
    expect(status(page)).to_have_text("Serving")
    model_page = page.url

    fleet.admin("dev_keys", {"name": "elsewhere", "models": ["other-*"]})
    key = fleet.admin("dev_keys", {"name": "support-bot", "models": ["acme/*"]})["key"]
    wait_for(lambda: chat(fleet, "acme/llama <8b>", key) == 200)
    chat(fleet, "acme/llama <8b>", key)
    keys = page.get_by_role("region", name="Keys that can use it")
    expect(keys.locator("tbody tr").first.locator("th, td")).to_contain_text(
        ["support-bot", "default", "2", "%"]
    )
    expect(keys).not_to_contain_text("elsewhere")

    fleet.admin("destinations", {"name": "spare", "endpoints": [spare.url]})
    follow(page, "Add rule")
    follow(page, "Cancel")
    expect(page).to_have_url(model_page)
    follow(page, "Add rule")
    page.get_by_label("Destination").select_option("spare")
    page.get_by_label("Priority").fill("1")
    press(page, "Create routing rule")
    expect(page).to_have_url(model_page)
    steps = page.locator(".step")
    expect(steps).to_contain_text(["100% of conversations", "Standing by"])
    expect(steps.first).to_contain_text("Hit rate 4")

    press(page, f"Drain {first.url}")
    expect(page).to_have_url(model_page)
    expect(steps).to_contain_text(["Drained", "100% of conversations"])
    expect(status(page)).to_have_text("Partly serving")
    assert_accessible(page)
    page.set_viewport_size({"width": 360, "height": 740})
    for path in (model_page, "/", "/models/"):
        page.goto(path)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
    page.set_viewport_size({"width": 1280, "height": 720})


def test_a_key_is_found_as_its_name_is_typed_and_switched_in_its_row(fleet, page):
    key = fleet.admin("dev_keys", {"name": "needle"})["id"]
    fleet.admin("dev_keys", {"name": "hay"})
    follow(page, "Dev keys")
    page.get_by_role("searchbox").press_sequentially("NEED")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("switch", name="Prefix KV Cache").uncheck()
    expect(page.get_by_role("row", name="needle")).to_contain_text("Saved")
    assert not fleet.admin(f"dev_keys/{key}")["skills"]["prefix_kv_cache"]
    assert_accessible(page, ["dark"])


def test_an_endpoint_is_shown_as_serving_only_if_a_request_is_served(fleet, page, new_engine):
    route(fleet, "renamed", new_engine())  # the gateway finds its only model
    route(fleet, "mistyped", new_engine(), upstream_model="mock-modle")
    route(fleet, "paused", new_engine())
    locked = new_engine(refusal=(401, {"error": "Unauthorized"}), pages={"/v1/models": (401, "")})
    route(fleet, "locked", locked)

    def reported():
        return {each["destination"]: each for each in fleet.admin("endpoints")["results"]}

    fleet.admin(f"endpoints/{reported()['paused']['id']}", {"draining": True}, "PATCH")
    for name, label in {
        "renamed": "Healthy",
        "mistyped": "Model missing",
        "paused": "Drained",
        "locked": "Key refused",
    }.items():
        serving = label == "Healthy"
        page.goto(f"/models/?name={name}")
        expect(page.locator(".step .state")).to_have_text(label)
        expect(status(page)).to_have_text("Serving" if serving else "Not serving")
        page.goto("/destinations/")
        expect(page.get_by_role("row", name=name)).to_contain_text(f"{serving:d} of 1 serving")
        assert (reported()[name]["serving"], chat(fleet, name) == 200) == (serving, serving), name
    assert not any(reported()[name]["healthy"] for name in ("mistyped", "locked"))
    metrics = send(f"{fleet.url}/metrics", fleet.token, None, "GET")[1]
    assert 'ace_control_endpoints{destination="mistyped",state="down"} 1' in metrics


def test_every_sample_body_works_and_changes_nothing_in_use(fleet, live):
    fleet.admin("deployments", {"name": "stopped", "model": "acme/m", "replicas": 0})
    before, drained = fleet.admin("configuration"), drains(fleet)
    samples = {
        (method.upper(), path): operation["requestBody"]["content"]["application/json"]["example"]
        for path, operations in fleet.admin("openapi.json")["paths"].items()
        for method, operation in operations.items()
        if "requestBody" in operation
    }
    refused = {}
    for (method, path), sample in sorted(samples.items(), reverse=True):  # POST before PATCH
        collection, has_id, _ = path.removeprefix("/api/v1/").partition("/{id}")
        target = fleet.admin(collection)["results"][0]["id"] if has_id else ""
        url = fleet.url + path.replace("{id}", str(target))
        code, reply = send(url, fleet.token, sample, method)
        if code >= 300 or '"type":"error"' in reply:
            refused[path] = reply
    assert len(samples) > 20
    assert list(refused) == ["/api/v1/password"], refused  # only its caller can fill that one in

    for section, entries in fleet.admin("configuration").items():
        is_list = isinstance(entries, list)
        kept = [each for each in entries if "example-" not in str(each)] if is_list else entries
        assert kept == before[section]
    assert {each["replicas"] for each in fleet.admin("deployments")["results"]} == {0}
    assert [each["role"] for each in fleet.admin("users")["results"]] == ["admin", "read_only"]
    assert "flushed" not in {each["action"] for each in fleet.admin("audit_log")["results"]}
    assert drains(fleet) == drained


def drains(fleet):
    return [each["url"] for each in fleet.admin("endpoints")["results"] if each["draining"]]


def test_the_references_sample_and_its_curl_line_work(fleet, page, live):
    follow(page, "API reference")
    page.locator("#operations-routing_rules-routing_rules_create button").first.click()
    press(page, "Try it out")
    press(page, "Execute")
    expect(page.locator(".live-responses-table")).to_contain_text("201")
    curl = page.locator(".curl").last.evaluate("code => code.value ?? code.textContent")
    environment = os.environ | {"ACE_ADMIN_TOKEN": fleet.token}
    ran = subprocess.run(["sh", "-c", curl], env=environment, capture_output=True, check=True)
    assert json.loads(ran.stdout)["model_alias"].startswith("example-")

    upload = page.locator("#operations-plans-plans_create")
    upload.get_by_role("button").first.click()
    upload.get_by_role("button", name="Try it out").click()
    upload.get_by_label("Request content type").select_option("multipart/form-data")
    expect(upload.get_by_placeholder("name")).to_have_value(re.compile("example-"))
    upload.get_by_role("button", name="Execute").click()
    expect(upload.locator(".live-responses-table")).to_contain_text("201")


def test_a_page_says_when_its_object_is_deleted(fleet, page):
    alias = fleet.admin("model_aliases", {"name": "short-lived"})["id"]
    page.goto(f"/models/{alias}/")
    fleet.admin(f"model_aliases/{alias}", method="DELETE")
    expect(page.get_by_role("alert")).to_contain_text("no longer exists")
    expect(status(page)).to_have_text("Unknown")
    page.goto("/models/")
    page.errors[:] = [error for error in page.errors if not EXPECTED.search(error)]


def test_every_live_page_says_when_it_has_lost_the_server(fleet, page, live):
    fleet.admin("cache/pins", {"model_alias": live, "messages": [SYSTEM]})
    pages = ("", f"models/?name={live}", "settings/fleet/", "deployments/", "pins/", "cache/")
    for path in pages:
        page.goto(f"/{path}")
        states = page.locator("main .state")
        expect(states.and_(page.locator(".unknown, .checking"))).to_have_count(0)
        page.context.set_offline(True)
        expect(page.get_by_role("alert")).to_be_visible()
        assert {"Unknown", "Reconnecting"} >= set(states.all_inner_texts()) > set(), path
        page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator("#connection")).to_have_text("Live")
    page.errors[:] = [error for error in page.errors if not EXPECTED.search(error)]


@pytest.mark.slow
def test_the_live_cache_notices_a_server_that_has_gone_silent(fleet, page):
    page.goto("/cache/")
    expect(page.locator("#connection")).to_have_text("Live")
    unanswered = []
    page.route("**/freshness/", lambda call: unanswered.append(call))
    expect(page.get_by_role("alert")).to_contain_text("Connection lost")
    expect(page.locator("#connection")).to_have_text("Unknown")
    page.unroute("**/freshness/")
    expect(page.locator("#connection")).to_have_text("Live")


def test_a_page_says_when_the_server_has_lost_redis(fleet, page, redis, live):
    page.goto(f"/models/?name={live}")
    expect(status(page)).to_have_text("Serving")
    redis.stop()
    expect(page.get_by_role("alert")).to_contain_text("cannot reach Redis")
    expect(status(page)).not_to_have_text("Serving")
    assert "Redis" in fleet.admin("endpoints")["results"][0]["detail"]
    redis.start()
    expect(status(page)).to_have_text("Serving")
    expect(page.get_by_role("alert")).to_be_hidden()
