"""Backends, deployments and the playground in a browser, on `up` with a real worker."""

import re
import subprocess

import psutil
import pytest
from playwright.sync_api import expect

from ace_fleet.launch.redis_server import find_redis_server
from benchmarks.rig.running_fleet import ACE_FLEET, RunningFleet, clean_environment
from tests.browser import assert_accessible, signed_in
from tests.mock_engine import MockEngine
from tests.parts import SECRET_KEY, RedisServer, wait_for
from tests.workers.fake_program import install, starts


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return tmp_path_factory.mktemp("programs")


@pytest.fixture(scope="module")
def environment(programs):
    runtimes = f"vllm={install(programs, 'vllm')}"
    with RedisServer(find_redis_server()) as redis:
        fleet = {"REDIS_URL": redis.url, "ACE_SECRET_KEY": SECRET_KEY}
        yield fleet | {"ACE_RUNTIMES": runtimes, "HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def bare_fleet(tmp_path_factory, environment):
    with RunningFleet(tmp_path_factory.mktemp("up"), "--no-engine", environment=environment) as up:
        yield up


@pytest.fixture(scope="module")
def page(bare_fleet):
    with signed_in(bare_fleet.url, bare_fleet.printed("Admin password")) as page:
        yield page


def click(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).first.click()


@pytest.mark.slow
def test_a_backend_is_tested_added_previewed_and_played_with(page, bare_fleet):
    with MockEngine(model="org/<b>llama", reports_cached=False).in_thread() as engine:
        page.goto("/settings/fleet/")
        page.get_by_label("Endpoint").fill(engine.url)
        click(page, "Test connection")
        expect(page.get_by_text("Start vLLM with --enable-prompt-tokens-details")).to_be_visible()
        click(page, engine.model)
        expect(page.get_by_label("Model Alias")).to_have_value("<b>llama")
        assert_accessible(page)
        page.get_by_label("Name").fill("gpus")
        click(page, "Add backend")
        expect(page.get_by_text("Healthy")).to_be_visible()
        click(page, "Preview")
        expect(page.locator("#preview")).to_contain_text(re.compile(r"100%.*<b>llama → gpus", re.S))

        engine.reports_cached, engine.reply = True, "<img src=x> Yes."
        click(page, "Playground", "link")
        for number, question in enumerate(("One?", "Two?"), 1):
            page.get_by_label("Message").fill(question)
            page.get_by_label("Message").press("Enter")
            expect(page.locator('.reply[aria-busy="false"]')).to_have_count(2 * number)
        with_skills, without = page.locator(".reply").all()[2:]
        expect(with_skills).to_contain_text(re.compile(r"Yes\..*[1-9]\d\d of \d+ tokens", re.S))
        expect(without).to_contain_text(re.compile(r"<img src=x>.*\s0 of .*ms to first", re.S))
        assert len(engine.requests[-1].body["messages"]) == 4
        assert_accessible(page)

        click(page, "Send sample traffic")
        expect(page.get_by_text("Sent 23 requests")).to_be_visible()

    def newest_reasons():
        records = bare_fleet.admin("requests")["results"]
        return len(records) == 4 + 23 and [record["miss_reason"] for record in records[:2]]

    wait_for(lambda: newest_reasons() == ["prompt_changed"] * 2)


@pytest.mark.slow
def test_a_model_is_deployed_watched_scaled_restarted_and_stopped(page, programs):
    page.goto("/workers/")
    expect(page.locator(".card", has_text="local")).to_contain_text("vLLM")
    click(page, "Deploy a model", "link")
    page.get_by_label("Name").fill("hosted")
    page.get_by_label("Model", exact=True).fill("org/model")
    page.get_by_label("Runtime").select_option("vllm")
    expect(page.get_by_label("Eviction")).to_be_hidden()
    page.get_by_label("Window").fill("many")
    click(page, "Create deployment")
    expect(page.get_by_label("Window")).to_have_attribute("aria-invalid", "true")
    expect(page.get_by_label("Window")).to_have_value("many")
    assert_accessible(page)
    page.get_by_label("Window").fill("2,048")
    (programs / "hold").touch()
    click(page, "Create deployment")
    expect(page.get_by_role("progressbar")).to_have_attribute("value", "0.4")
    expect(page.locator("#log")).to_contain_text("--max-model-len 2048")
    assert_accessible(page)
    (programs / "hold").unlink()

    page.get_by_label("Replicas").fill("2")
    click(page, "Scale")
    expect(page.locator(".state.ready")).to_have_count(2)
    click(page, "Restart")
    wait_for(lambda: len(starts(programs)) == 4)
    expect(page.locator(".state.ready")).to_have_count(2)
    click(page, "Stop")
    wait_for(lambda: not any(psutil.pid_exists(start["pid"]) for start in starts(programs)))
    for listing in ("Deployments", "Workers"):
        click(page, listing, "link")
        assert_accessible(page, ["light"])


def test_a_restart_passes_from_worker_to_worker(bare_fleet, environment, programs):
    command = [ACE_FLEET, "worker", "--name=second"]
    with subprocess.Popen(command, env=clean_environment() | environment) as second:
        try:
            wait_for(lambda: len(bare_fleet.admin("workers")["results"]) == 2, 60)
            body = {"name": "spread", "model": "org/model", "runtime": "vllm", "replicas": 2}
            path = f"deployments/{bare_fleet.admin('deployments', body)['id']}"
            wait_for(lambda: bare_fleet.admin(path)["status"] == "ready", 60)
            before = len(starts(programs))
            assert bare_fleet.admin(f"{path}/restart", {}) == {"workers": ["local", "second"]}
            wait_for(lambda: len(starts(programs)) == before + 2, 60)
            assert psutil.Process(starts(programs)[-1]["pid"]).ppid() == second.pid
        finally:
            second.terminate()
