"""An admin prices a model and gives a team a budget, in Chromium."""

import pytest
from playwright.sync_api import expect

from bus.money import NANOS
from fleet.models import DevKey
from tests.browser import assert_accessible
from tests.fleet.control import BACKEND, catalog, off_loop
from tests.fleet.pages.test_people_browser import follow, press
from tests.fleet.usage.test_money import charge


@pytest.mark.slow
def test_a_team_gets_a_budget_and_spends_it(page, api):
    api.create("routing_rules", **BACKEND)
    follow(page, "Models")
    follow(page, "llama")
    follow(page, "Name and prices")
    page.get_by_label("Input price", exact=True).fill("$0.075")
    page.get_by_label("Output price").fill("0,3")
    press(page, "Save")
    expect(page.get_by_text("cost $0.075 as input")).to_be_visible()

    follow(page, "Tenants")
    follow(page, "New tenant")
    page.get_by_label("Name", exact=True).fill("research")
    page.get_by_label("Groups").fill("ml-team")
    page.get_by_label("llama").check()
    page.get_by_label("Budget").fill("1k")
    assert_accessible(page)
    press(page, "Create tenant")
    expect(page.get_by_role("row", name="research")).to_contain_text("$0.00 of $1,000.00")
    assert catalog().tenants[-1].models == ("llama",)

    key = api.create("dev_keys", name="bot", tenant="research", budget=1200)["id"]
    off_loop(lambda: charge(DevKey.objects.get(pk=key), 400 * NANOS, 601 * NANOS))
    page.reload()
    expect(page.get_by_role("row", name="research")).to_contain_text("Refused until")
    assert_accessible(page)
    follow(page, "research")
    expect(page.get_by_text("$1,001.00", exact=True)).to_be_visible()
