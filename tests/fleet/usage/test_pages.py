"""The overview, a key's page and the planner: as HTML, and in real Chromium."""

import html
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from playwright.sync_api import expect

from bus.secret import credential_digest
from fleet.models import DevKey, Tenant
from fleet.tasks import run_plans
from tests.browser import assert_accessible
from tests.fleet.control import catalog
from tests.fleet.records import store_a_miss_and_a_hit
from tests.fleet.traces import TRACE


def off_the_loop(call, **arguments):
    """Django refuses SQL on the thread where Playwright keeps its event loop."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(call, **arguments).result()
        thread.submit(lambda: connection.close()).result()


def used_key(name):
    key = DevKey.issue(name=name, tenant=Tenant.named(name))
    store_a_miss_and_a_hit(dev_key=key.pk, tenant=name, model_alias=name, endpoint=name)
    return key


def test_queries_do_not_grow_with_the_fleet(console):
    def queries(path):
        with CaptureQueriesContext(connection) as captured:
            assert console.get(path).status_code == 200
        return len(captured)

    key = used_key("first")
    paths = ["/", "/?by=dev_key&window=30d", "/?tenant=first", "/keys/", f"/keys/{key.pk}/usage/"]
    before = list(map(queries, paths))
    for number in range(20):
        used_key(f"key {number}")
    assert list(map(queries, paths)) == before


def test_a_name_stays_text(console):
    name = '"><script>alert(1)</script>'
    key = used_key(name)
    paths = [f"/?by={by}" for by in ("model_alias", "endpoint", "tenant", "dev_key")]
    for path in [*paths, f"/?tenant={name}", f"/keys/{key.pk}/usage/", f"/keys/{key.pk}/rotate/"]:
        page = console.get(path).text
        assert name not in page, path
        assert html.escape(name) in page, path


def test_rotating_changes_only_the_secret(api, console):
    key = api.create("dev_keys", name="bot", rpm=5)
    status, rotated = api.call("POST", f"dev_keys/{key['id']}/rotate")
    assert (status, rotated["id"], rotated["rpm"]) == (200, key["id"], 5)
    assert rotated["key"] != key["key"]
    assert "key" not in api.get(f"dev_keys/{key['id']}")
    stale = console.post(f"/keys/{key['id']}/rotate/", {"replaces": "another"}, follow=True)
    assert "was already rotated" in stale.text
    assert [each.digest for each in catalog().keys] == [credential_digest(rotated["key"])]


def test_a_revoked_key_keeps_its_page(console):
    key = used_key("bot")
    key.revoke()
    assert "bot (revoked)" in console.get("/?by=dev_key").text
    assert "45.0%" in console.get(f"/keys/{key.pk}/usage/").text


@pytest.mark.slow
def test_the_overview_refreshes_and_links_to_a_key(page, api):
    expect(page.get_by_role("link", name="Add a model")).to_be_visible()
    page.get_by_role("link", name="Live", exact=True).click()
    key = api.create("dev_keys", name="bot")
    off_the_loop(store_a_miss_and_a_hit, dev_key=key["id"])
    expect(page.locator(".figures").first).to_contain_text("45.0%")
    page.get_by_role("img", name="Requests.").press("End")
    expect(page.locator("line-chart[reading]")).to_contain_text("UTC")

    page.get_by_role("link", name="Set a price").click()
    page.get_by_label("Price of a million").fill("ten")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("is not a number")
    page.get_by_label("Price of a million").fill("1000")
    page.keyboard.press("Enter")
    expect(page.locator(".figures").last).to_contain_text("$0.90")
    assert_accessible(page)

    page.get_by_role("link", name="Key", exact=True).click()
    page.get_by_role("link", name="bot").click()
    expect(page.get_by_role("switch", name="Prefix KV Cache")).to_be_checked()
    expect(page.locator(".figures").first).to_contain_text("45.0%")
    assert_accessible(page)
    page.get_by_role("link", name="Rotate bot").click()
    page.get_by_role("button", name="Rotate dev key").click()
    expect(page.get_by_role("figure", name="curl")).to_contain_text("sk-ace-")
    secret = page.locator("figure code").first.inner_text()
    assert catalog().keys[0].digest == credential_digest(secret) != credential_digest(key["key"])


@pytest.mark.slow
def test_a_trace_is_uploaded_and_its_curves_appear(page):
    page.get_by_role("link", name="Planner").click()
    assert_accessible(page, ["light"])
    file = {"name": "agents.jsonl", "mimeType": "text/plain", "buffer": TRACE}
    page.get_by_label("Trace", exact=True).set_input_files(file)
    page.get_by_label("Cache sizes").fill("lots")
    page.get_by_role("button", name="Run plan").click()
    expect(page.get_by_label("Use agents.jsonl")).to_be_checked()
    assert_accessible(page, ["light"])
    page.get_by_label("Cache sizes").fill("2k, 5k")
    page.get_by_role("button", name="Run plan").click()
    expect(page.get_by_text("Queued")).to_be_visible()
    off_the_loop(run_plans)
    expect(page.get_by_text("Done")).to_be_visible()
    page.get_by_role("img", name="Hit rate by cache size").press("End")
    expect(page.locator(".reading")).to_contain_text(re.compile(r"5K tokens.*1 engine 66\.7%"))
    assert_accessible(page)
    page.get_by_role("button", name="Delete plan").click()
    expect(page.get_by_text("No plan yet")).to_be_visible()
