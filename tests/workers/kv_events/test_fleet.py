"""A whole fleet follows a mock vLLM. tests/real_engines does the same with the real one."""

from tests.mock_engine import BLOCK_TOKENS, CHARACTERS_PER_TOKEN, render
from tests.workers.fake_program import install
from tests.workers.kv_events.following_fleet import (
    Traffic,
    check_through_restarts,
    fleet_of,
    miss_reasons,
)
from tests.workers.kv_events.publishing_engine import CAPACITY


def tokenize(body):
    text, size = render(body), CHARACTERS_PER_TOKEN
    return [text[start : start + size] for start in range(0, len(text) + 1, size)]


def test_the_tree_predicts_reuse_and_explains_misses_through_restarts(tmp_path, own_redis):
    with fleet_of(tmp_path, own_redis, f"--runtime=vllm={install(tmp_path, 'vllm')}") as fleet:
        fleet.deploy("chat", model="publishing", runtime="vllm", options={"task": "generate"})
        traffic = Traffic(fleet, tokenize, BLOCK_TOKENS)
        traffic.await_empty_tree()
        traffic.check(30)

        tree = fleet.tree()
        assert tree["used_tokens"] == tree["capacity_tokens"] == CAPACITY
        assert set(miss_reasons(traffic)) - {"paused"} == {"evicted"}
        check_through_restarts(traffic, 6)
