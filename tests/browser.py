"""Real Chromium, signed in to the console. ACE_TEST_BROWSER names one that is not on PATH."""

import os
import shutil
from contextlib import contextmanager

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

NAMES = (os.environ.get("ACE_TEST_BROWSER", ""), "chromium", "chromium-browser", "google-chrome")


@contextmanager
def browser_page(url):
    """Any error in the browser's console fails the test."""
    executable = next(filter(None, map(shutil.which, NAMES)), None)
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        page = browser.new_page(base_url=url)
        page.errors = []
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on("console", lambda line: line.type == "error" and page.errors.append(line.text))
        yield page
        browser.close()
    assert page.errors == []


@contextmanager
def signed_in(url, password, username="admin"):
    with browser_page(url) as page:
        page.goto("/")
        page.get_by_label("Username").fill(username)
        page.get_by_label("Password").fill(password)
        page.get_by_role("button", name="Sign in").click()
        page.wait_for_url(lambda url: "login" not in url)
        yield page


def assert_accessible(page, schemes=("light", "dark")):
    """Fails on any serious or critical finding of axe in the page as it stands."""
    findings = []
    for scheme in schemes:
        page.emulate_media(color_scheme=scheme, reduced_motion="reduce")  # no colour is mid-fade
        # To preload, axe would fetch the style sheets again, for rules that are not run here.
        found = Axe().run(page, options={"resultTypes": ["violations"], "preload": False})
        findings += [
            f"{scheme}: {violation['id']}: {node['html'][:200]}: {node['failureSummary']}"
            for violation in found.response["violations"]
            for node in violation["nodes"]
            if node["impact"] in ("serious", "critical")
        ]
    page.emulate_media(color_scheme="null", reduced_motion="null")
    assert not findings, "\n".join([page.url, *findings])
