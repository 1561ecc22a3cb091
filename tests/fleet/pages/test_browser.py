"""The console in real Chromium, under its content security policy."""

from playwright.sync_api import expect

from bus.catalog import Skills
from tests.fleet.control import (
    BACKEND,
    OUTSIDE,
    catalog,
    gateway_sees,
)
from tests.parts import wait_for


def test_a_backend_is_added_watched_and_drained(page):
    page.get_by_role("link", name="Custom OSS Fleet").click()
    page.get_by_label("Name").fill("gpus")
    page.get_by_label("Endpoint").fill("not a url")
    page.get_by_label("Model Alias").fill("llama")
    page.get_by_role("button", name="Add backend").click()
    expect(page.get_by_role("alert")).to_contain_text("one URL")
    expect(page.get_by_label("Endpoint")).to_be_focused()
    page.get_by_label("Endpoint").fill(f"{OUTSIDE}/v1")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Requests for llama now go to gpus.")).to_be_visible()
    gateway_sees(in_flight=3)
    expect(page.get_by_text("3 in flight")).to_be_visible()
    page.get_by_role("button", name="Drain").click()
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    assert catalog().draining == (OUTSIDE,)


def test_a_key_is_made_switched_and_revoked(page):
    page.goto("/keys/new/")
    page.get_by_label("Name").fill("bot")
    page.get_by_role("button", name="Create dev key").click()
    expect(page.locator("figure").first).to_contain_text("sk-ace-")
    page.get_by_role("link", name="Done").click()
    page.wait_for_load_state()
    page.get_by_role("switch", name="Radix Cache Attention").uncheck()
    expect(page.get_by_text("Only tool schemas and leading system messages")).to_be_visible()
    page.get_by_role("switch", name="Prefix KV Cache").press("Space")
    wait_for(lambda: catalog().keys[0].skills == Skills(False, False))
    page.get_by_role("link", name="Revoke bot").click()
    page.get_by_role("button", name="Revoke dev key").click()
    expect(page.get_by_text("No dev key yet")).to_be_visible()
    assert catalog().keys == ()


def test_a_switch_that_was_not_saved_flips_back(page, api):
    key = api.create("dev_keys", name="bot")
    page.goto("/keys/")
    api.call("DELETE", f"dev_keys/{key['id']}")
    page.get_by_role("switch", name="Prefix KV Cache").click()
    expect(page.get_by_text("That was not saved.")).to_be_visible()
    expect(page.get_by_role("switch", name="Prefix KV Cache")).to_be_checked()
    assert all("404" in error for error in page.errors)
    page.errors.clear()


def test_no_page_is_wider_than_a_phone(page, api):
    api.create("routing_rules", **BACKEND | {"model_alias": "long" * 40})
    api.create("dev_keys", name="long" * 40, rpm=10)
    gateway_sees()
    page.set_viewport_size({"width": 360, "height": 740})
    for path in (
        "cache",
        "requests",
        "settings/fleet",
        "destinations",
        "models",
        "rules",
        "keys",
        "rules/new",
    ):
        page.goto(f"/{path}/")
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
