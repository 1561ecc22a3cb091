"""A developer's first visit, in Chromium: from single sign-on to an answer, with no admin."""

import json
import shlex
from urllib.request import Request, urlopen

from django.test import override_settings
from playwright.sync_api import expect

from bus.topics import GATEWAYS
from fleet.usage.store import store_waiting_usage
from tests.browser import assert_accessible, browser_page
from tests.fleet.control import bus, off_loop
from tests.mock_engine import MockEngine
from tests.parts import wait_for


def run_curl(recipe):
    """Sends what the recipe would."""
    _, url, *flags = shlex.split(recipe.replace("\\\n", " "))
    pairs = list(zip(flags[::2], flags[1::2], strict=True))
    headers = dict(value.split(": ", 1) for flag, value in pairs if flag == "-H")
    with urlopen(Request(url, dict(pairs)["-d"].encode(), headers)) as reply:
        return json.load(reply)


def gateway_knows(url):
    gateways = bus(lambda link: link.present(GATEWAYS))
    return any(endpoint.url == url for each in gateways for endpoint in each.endpoints)


def test_from_a_first_sign_in_to_a_first_answer(provider, api, server, background, gateway_url):
    provider.knows("8f14e45f", preferred_username="ada", groups=["ml"])
    with (
        MockEngine().in_thread() as engine,
        override_settings(GATEWAY_URL=gateway_url),
        browser_page(server.url) as page,
    ):
        api.create("model_aliases", name="chat", input_price=2000, output_price=8000)
        api.create("routing_rules", model_alias="chat", destination="d", endpoint=engine.url)
        api.patch(f"tenants/{api.list('tenants')[0]['id']}", budget=50)
        wait_for(lambda: gateway_knows(engine.url), 60)
        # The mock's page would load a style sheet from the internet.
        page.route("https://**/*", lambda route: route.fulfill(content_type="text/css", body=""))
        page.route("**/favicon.ico", lambda route: route.fulfill(status=204))

        page.goto("/")
        page.get_by_role("link", name="Continue with single sign-on").click()
        page.get_by_placeholder("sub").fill("8f14e45f")
        page.get_by_role("button", name="Authorize").click()
        expect(page.get_by_label("Tenant research")).to_contain_text("$0.00 of $50.00")
        page.get_by_role("link", name="Create your first key").click()
        page.get_by_label("Name", exact=True).fill("laptop")
        page.get_by_role("button", name="Create dev key").click()
        recipe = page.locator("figure", has_text="curl ").locator("code").first.inner_text()
        page.get_by_role("link", name="Done").click()
        page.get_by_role("switch", name="Prefix KV Cache").uncheck()
        expect(page.get_by_text("Saved")).to_be_visible()

        assert run_curl(recipe)["choices"][0]["message"]["content"] == engine.reply

        wait_for(lambda: off_loop(store_waiting_usage) or api.list("requests"), 60)
        page.get_by_role("link", name="Overview").click()
        expect(page.get_by_text("1 request")).to_be_visible()
        expect(page.get_by_text("Why it misses")).to_be_visible()
        expect(page.get_by_label("Tenant research")).not_to_contain_text("$0.00 of")
        assert_accessible(page, ["light"])
    assert {each["user"] for each in api.list("audit_log?kind=dev_key")} == {"ada"}
