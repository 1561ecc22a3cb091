"""Deploying by name over REST and in the console, with workers that read models on the bus."""

import asyncio

import pytest
from playwright.sync_api import expect

from bus.link import Link
from bus.model_facts import ModelReport
from bus.presence import Device, WorkerHeartbeat
from bus.topics import MODEL_QUERIES, MODEL_REPORTS, WORKERS
from tests.fleet.control import announce, catalog, every_row
from tests.parts import wait_for
from tests.workers.models.folders import LLAMA_8B, LLAMA_70B, write_adapter, write_model
from workers.models.queries import read_model


@pytest.fixture
def join(server, redis_url, secret):
    """Adds a worker of two GPUs. One named `bare` has no model's folder."""

    async def answer():
        async with Link(redis_url, secret) as link:
            async for [query] in link.follow(MODEL_QUERIES, replay=True):
                for name in query.workers:
                    lacking = name == "bare" and ModelReport(problem="There is no such folder.")
                    report = lacking or await read_model(query, secret)
                    await link.set_value(MODEL_REPORTS, query.report_name(name), report)

    def join(name="w", gib=80, runtimes=("ace", "vllm")):
        gpus = tuple(
            Device(name=f"cuda:{n}", total_bytes=gib << 30, free_bytes=gib << 30) for n in (0, 1)
        )
        devices = {"devices": ("cuda:0", "cuda:1"), "device_details": gpus}
        announce(WORKERS, WorkerHeartbeat(name=name, host="h", runtimes=runtimes, **devices))

    answering = asyncio.run_coroutine_threadsafe(answer(), server.loop)
    yield join
    answering.cancel()


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "Llama-8B", LLAMA_8B, weight_bytes=16 * 10**9)


def placed():
    return wait_for(lambda: catalog() and catalog().placements)


def test_check_stores_nothing_and_its_options_can_be_deployed(api, join, model):
    body = {"model": model, "runtime": "auto"}
    assert "No worker is live" in api.call("POST", "deployments/check", body).body["detail"]
    join()
    before = every_row()
    status, found = api.call("POST", "deployments/check", body)
    assert (status, found["fits"], found["runtime"]) == (200, True, "vllm")
    assert (found["weight_bytes"], found["warm_conversations"]) == (16 * 10**9, 14)
    assert every_row() == before
    api.create("deployments", name="d", model=model, runtime="vllm", options=found["options"])
    missing = api.call("POST", "deployments/check", {"name": "d", "model": f"{model}-typo"}).body
    assert (missing["fits"], missing["runtime"], missing["kv_tokens"]) == (False, "ace", None)
    assert "There is no" in missing["detail"]
    assert api.call("POST", "deployments/check", body | {"options": {"gpus": 0}}).status == 400


def test_auto_runs_where_the_model_is_and_chooses_again_after_an_edit(api, background, join, model):
    join("bare")
    join("w")
    path = f"deployments/{api.create('deployments', name='d', model=model, runtime='auto')['id']}"
    [first] = placed()
    assert (first.worker, first.runtime, first.program_options.gpus) == ("w", "vllm", 1)
    assert catalog().destinations[0].engine == "vllm"
    shown = api.get(path)
    assert (shown["runtime"], shown["options"]) == ("auto", {})
    assert shown["check"]["options"]["tool_parser"] == "hermes"
    assert api.patch(path, replicas=2)["check"] == shown["check"]
    assert api.patch(path, options={"eviction": "lru"})["check"] is None
    wait_for(lambda: [each.runtime for each in catalog().placements] == ["ace", "ace"])


def test_a_model_that_fits_nowhere_starts_when_a_larger_worker_joins(
    api, background, join, tmp_path
):
    join(gib=24)
    model = write_model(tmp_path, LLAMA_70B)
    path = f"deployments/{api.create('deployments', name='d', model=model, runtime='auto')['id']}"
    wait_for(lambda: api.get(path)["status"] == "failed")
    assert "It does not fit" in api.get(path)["engines"][0]["detail"]
    join("large", gib=140)
    assert [(each.worker, each.program_options.gpus) for each in placed()] == [("large", 2)]


def test_sizing_a_named_runtime_does_not_change_what_its_engines_run(api, background, join, model):
    join()
    made = api.create("deployments", name="d", model=model, runtime="vllm")
    [before] = placed()
    wait_for(lambda: catalog().placements[0].needed_bytes)
    assert api.get(f"deployments/{made['id']}")["check"]["fits"]
    assert catalog().placements[0].program_options == before.program_options


def test_the_form_shows_each_choice_before_it_deploys(page, api, join, model, tmp_path):
    join()
    page.goto("/deployments/new/")
    expect(page.get_by_label("Runtime")).to_have_value("auto")
    page.get_by_label("Model", exact=True).fill(model)
    check = page.locator("#check")
    expect(check).to_contain_text("keeps 14 conversations of 32,000 tokens warm")
    expect(page.get_by_label("Tool call parser")).to_have_attribute("placeholder", "auto: hermes")
    page.get_by_label("KV precision").select_option("fp8")
    expect(check).to_contain_text("keeps 28 conversations")
    page.get_by_label("GPUs", exact=True).fill("many")
    expect(check).to_contain_text("GPUs:")
    page.get_by_label("GPUs", exact=True).fill("2")
    page.get_by_label("LoRA adapters").fill(f" sql = {write_adapter(tmp_path / 'sql', 8)}\n")
    page.get_by_label("Alias").fill("chat")
    expect(check).to_contain_text("lora_adapters: sql=")
    page.get_by_role("button", name="Create deployment").click()
    expect(page.locator("#summary")).to_contain_text("on vLLM, chosen automatically")
    assert api.list("deployments")[0]["name"] == "llama-8b"
    assert [rule["model_alias"] for rule in api.list("routing_rules")] == ["chat", "sql"]
    assert placed()[0].program_options.gpus == 2
