"""People, tokens, the audit log and the API reference in Chromium, and axe on older pages."""

import pytest
from playwright.sync_api import expect

from tests.browser import assert_accessible
from tests.fleet.control import BACKEND, PASSWORD


def press(page, name):
    page.get_by_role("button", name=name).click()


def follow(page, name):
    page.get_by_role("link", name=name).first.click()


@pytest.mark.slow
def test_an_admin_adds_a_viewer_who_can_only_look(page, api):
    api.create("routing_rules", **BACKEND)
    follow(page, "People")
    follow(page, "New user")
    page.get_by_label("Username").fill("ada")
    page.get_by_label("Password", exact=True).fill("short")
    press(page, "Create user")
    expect(page.get_by_role("alert").first).to_contain_text("too short")
    expect(page.get_by_label("Username")).to_have_value("ada")
    assert_accessible(page)
    page.get_by_label("Password", exact=True).fill(PASSWORD)
    press(page, "Create user")
    expect(page.get_by_role("row", name="ada")).to_contain_text("Read-only")
    assert_accessible(page)

    press(page, "Sign out")
    page.get_by_label("Username").fill("ada")
    page.get_by_label("Password").fill("wrong")
    press(page, "Sign in")
    expect(page.get_by_role("alert")).to_contain_text("do not match")
    assert_accessible(page)
    page.get_by_label("Password").fill(PASSWORD)
    press(page, "Sign in")
    follow(page, "Models")
    follow(page, "llama")
    expect(page.get_by_role("heading", name="gpus")).to_be_visible()
    expect(page.locator(".route :is(a, button)")).to_have_count(0)
    follow(page, "ada Read-only")
    page.get_by_label("Current password").fill(PASSWORD)
    page.get_by_label("New password").fill("another long password")
    press(page, "Change password")
    expect(page.get_by_role("status")).to_contain_text("Your password is changed")
    assert_accessible(page)


def test_a_token_is_made_used_revoked_and_audited(page, api):
    follow(page, "API tokens")
    follow(page, "New token")
    page.get_by_label("Name").fill("deploy")
    page.get_by_label("Role").select_option("Admin")
    press(page, "Create API token")
    token = page.get_by_role("figure", name="Admin token").locator("code").inner_text()
    assert_accessible(page)
    assert api.call("POST", "model_aliases", {"name": "by-script"}, token).status == 201
    follow(page, "Done")
    follow(page, "Revoke deploy")
    press(page, "Revoke API token")
    expect(page.get_by_role("status")).to_have_text("Revoked deploy.")
    assert api.call("GET", "model_aliases", token=token).status == 401

    follow(page, "Audit log")
    expect(page.get_by_role("row").nth(1)).to_contain_text("Deleted API token")
    assert_accessible(page)
    page.get_by_label("Kind").select_option("Model alias")
    press(page, "Filter")
    expect(page.locator("tbody tr")).to_contain_text(["with token deploy"])
    expect(page.locator("tbody tr")).to_have_count(1)


@pytest.mark.slow
def test_the_reference_calls_the_api_and_loads_nothing_from_elsewhere(page, server, api):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    follow(page, "API reference")
    page.locator("#operations-model_aliases-model_aliases_create button").first.click()
    press(page, "Try it out")
    page.locator("textarea").fill('{"name": "tried"}')
    press(page, "Execute")
    expect(page.locator(".live-responses-table")).to_contain_text("201")
    assert api.list("model_aliases")[0]["name"] == "tried"
    assert [url for url in fetched if not url.startswith(server.url)] == []
    assert_accessible(page)


@pytest.mark.slow
def test_the_routing_pages_are_accessible(page, api):
    page.goto("/rules/")
    assert_accessible(page)
    rule = api.create("routing_rules", **BACKEND)["id"]
    destination = api.list("destinations")[0]["id"]
    lists = ("/destinations/", "/models/", "/rules/")
    for path in (*lists, f"/destinations/{destination}/", f"/rules/{rule}/"):
        page.goto(path)
        assert_accessible(page)
    page.goto(f"/destinations/{destination}/delete/")
    expect(page.get_by_role("alert")).to_contain_text("is used by")
    assert_accessible(page)
