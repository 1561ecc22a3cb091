"""The request log and a request's page in real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.browser import assert_accessible
from tests.fleet.misses.samples import CLOCK, log_request

CLIENT = "<script>alert(1)</script>"


@pytest.mark.slow
def test_from_the_log_to_the_cause_of_a_miss(page, api):
    page.get_by_role("link", name="Requests", exact=True).click()
    expect(page.get_by_text("No request yet")).to_be_visible()
    key = api.create("dev_keys", name="bot")["id"]
    log_request("other", {"dev_key": key + 1})
    log_request("clock", {"dev_key": key, "user_agent": CLIENT}, **CLOCK)
    page.get_by_label("Status").fill("teapot")
    page.get_by_role("button", name="Filter").click()
    expect(page.get_by_role("alert")).to_contain_text("status")
    expect(page.get_by_label("Status")).to_have_value("teapot")
    page.errors[:] = [error for error in page.errors if "400" not in error]

    page.get_by_label("Status").fill(" 200 ")
    page.get_by_label("Dev key").select_option(label="bot")
    page.get_by_role("button", name="Filter").click()
    expect(page.get_by_role("region", name="Why it misses")).to_contain_text(CLIENT)
    expect(page.locator("tbody tr")).to_have_count(1)
    assert_accessible(page)

    page.locator("tbody a").click()
    expect(page.locator(".finding")).to_have_text(
        "Message 0 changes within characters 0 to 40, and the 900 tokens after it repeat. "
        "Put the changing part last, or make it change less often."
    )
    expect(page.locator(".prompt rect")).to_have_count(3)
    expect(page.locator("tbody")).to_contain_text("Draining")
    assert_accessible(page)
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    page.goto("/requests/")
    page.get_by_label("Go to a request").fill(" other ")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Evicted")).to_be_visible()
