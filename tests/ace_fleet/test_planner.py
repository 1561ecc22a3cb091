"""The planner against a real engine whose cache is too small for its traffic."""

import re

import pytest
from playwright.sync_api import expect

from benchmarks.console.planner import Case, Script, send, wait_for_engines, wait_for_log
from benchmarks.rig.running_fleet import RunningFleet
from benchmarks.rig.tiny_model import save_tiny_model
from tests.ace_fleet.chat import text
from tests.browser import assert_accessible, signed_in


def workload(rng):
    """The tiny model reads bytes, so it counts four times the tokens that the gateway expects."""
    systems = [text(words, seed=words) for words in (20, 60, 90, 140)]
    return [Script(each, [f"Hi {rng.random()}"], 4) for each in rng.choices(systems, k=60)]


def figures(page, title):
    shown = page.locator(".figures > div").filter(has=page.get_by_role("term").get_by_text(title))
    numbers = re.findall(r"\d[\d,.]*\d|\d", shown.inner_text())
    return [float(each.replace(",", "")) for each in numbers]


def test_it_matches_the_fleet_and_its_enough_serves_every_request(tmp_path):
    case, model = Case(workload, engines=1, kv_tokens=1024), save_tiny_model(tmp_path / "model")
    with (
        RunningFleet(tmp_path, f"--model={model}", "--kv-tokens=1024", "--dtype=float32") as fleet,
        signed_in(fleet.url, fleet.printed("Admin password")) as page,
    ):
        requests, hit_rate = send(fleet, case, seed=0)
        wait_for_log(fleet, requests)
        page.get_by_role("link", name="Planner").click()
        page.get_by_label("First token within").fill("0")
        page.get_by_role("button", name="Run plan").click()
        expect(page.get_by_text("Done")).to_be_visible()
        assert_accessible(page, ["light"])
        engines, size, measured, simulated = figures(page, "Today")
        assert (engines, size, measured) == (1, 1024, pytest.approx(100 * hit_rate, abs=0.1))
        assert simulated == pytest.approx(measured, abs=3)

        engines, size, promised, _ = figures(page, "Enough")
        assert promised > measured + 10
        page.get_by_role("link", name="Edit the deployment").click()
        page.locator("#kv_tokens").fill(f"{size:,.0f}")
        page.get_by_role("button", name="Save").click()
        wait_for_engines(fleet, int(engines), int(size))
        assert 100 * send(fleet, case, seed=0)[1] == pytest.approx(promised, abs=3)
