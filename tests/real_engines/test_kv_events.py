"""A fleet's tree of real vLLM, with a cache so small that it evicts all the time."""

from collections import Counter

import pytest
from playwright.sync_api import expect
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.browser import signed_in
from tests.workers.kv_events.following_fleet import (
    PASSWORD,
    Traffic,
    check_through_restarts,
    fleet_of,
    miss_reasons,
)

KV_TOKENS = 3072
BLOCK_TOKENS = 128  # vLLM's on a CPU


@pytest.mark.timeout(3000)
def test_the_tree_predicts_each_requests_cached_tokens(
    vllm_executable, model_folder, tmp_path, own_redis
):
    tokenizer = AutoTokenizer.from_pretrained(model_folder)

    shallow = tmp_path / "model"  # two of its layers, since only the cache matters here
    AutoModelForCausalLM.from_pretrained(model_folder, num_hidden_layers=2).save_pretrained(shallow)
    tokenizer.save_pretrained(shallow)

    def tokenize(body):
        if "prompt" in body:
            return tokenizer(body["prompt"])["input_ids"]
        chat = tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True)
        return chat["input_ids"]

    options = {"task": "generate", "dtype": "float32", "eager": True, "kv_tokens": KV_TOKENS}
    with fleet_of(tmp_path, own_redis, f"--runtime=vllm={vllm_executable}") as fleet:
        fleet.deploy("chat", model=str(shallow), runtime="vllm", options=options)
        traffic = Traffic(fleet, tokenize, BLOCK_TOKENS)
        traffic.await_empty_tree()
        traffic.check(200)
        reasons = miss_reasons(traffic)
        print(f"{traffic.evictions} evictions; losses of two blocks or more: {Counter(reasons)}")

        assert KV_TOKENS - 2 * BLOCK_TOKENS <= fleet.tree()["used_tokens"] <= KV_TOKENS
        with signed_in(fleet.control.url, PASSWORD) as page:
            page.goto("/cache/")
            expect(page.locator("#gauges")).to_contain_text("Exact")
            expect(page.locator("#evictions")).to_contain_text("Evicted 128 tokens")
            page.screenshot(path=tmp_path / "cache.png", full_page=True)
        check_through_restarts(traffic, 15)
        assert set(reasons) - {"paused"} == {"evicted"}
