from contextlib import suppress

import openai
import pytest
from playwright.sync_api import expect

from benchmarks.rig.running_fleet import RunningFleet
from tests.ace_fleet.chat import Conversation, text
from tests.browser import signed_in
from tests.mock_engine import MockEngine
from tests.parts import wait_for


def test_an_operator_adds_a_backend_flips_a_skill_and_sees_an_eviction(fleet):
    key = fleet.new_key("browser")
    password = fleet.printed("Admin password")
    with signed_in(fleet.url, password) as page, MockEngine().in_thread() as backend:
        page.get_by_role("link", name="Custom OSS Fleet").click()
        page.get_by_label("Name").fill("my-vllm")
        page.get_by_label("Endpoint").fill(f" {backend.url}/v1/ ")
        page.get_by_label("Model Alias").fill("my-model")
        page.get_by_role("button", name="Add backend").click()

        def radix_reaches_the_backend():
            with suppress(openai.NotFoundError):
                Conversation(fleet.url, key, "Be brief.", model="my-model").say("Hello.")
                return backend.requests[-1].body["enable_radix_attention"]

        wait_for(radix_reaches_the_backend)

        page.goto("/keys/")
        row = page.get_by_role("row", name="browser-")
        switch = row.get_by_role("switch", name="Radix Cache Attention")
        switch.uncheck()
        wait_for(lambda: radix_reaches_the_backend() is False)

        # With the other skill, system prompts alone now overfill the real engines.
        page.goto("/cache/")
        expect(page.locator("#connection")).to_have_text("Live")
        for seed in range(3):
            Conversation(fleet.url, key, text(1100, seed)).say("Hello.", 1)
        expect(page.locator("#evictions li").filter(has_text="browser").first).to_contain_text(
            "Evicted"
        )

    for path, field in (("routing_rules", "destination"), ("destinations", "name")):
        [mine] = [each for each in fleet.admin(path)["results"] if each[field] == "my-vllm"]
        fleet.admin(f"{path}/{mine['id']}", method="DELETE")


@pytest.mark.slow
def test_one_button_fills_the_overview_with_sample_traffic(tmp_path):
    with RunningFleet(tmp_path, "--no-engine") as fleet, MockEngine().in_thread() as backend:
        rule = {"destination": "mine", "endpoint": backend.url, "model_alias": "default"}
        fleet.admin("routing_rules", rule)
        with signed_in(fleet.url, fleet.printed("Admin password")) as page:
            page.get_by_role("button", name="Send sample traffic").click()
            expect(page.get_by_text("Tokens reused").first).to_be_visible()
