"""A deployment of an embedding or a rerank model is sent only what it can answer."""

import pytest

from bus.catalog import Destination, Rule
from bus.presence import EngineStatus, HostedEngine, WorkerHeartbeat
from bus.topics import WORKERS, Heartbeats
from gateway.endpoints.canary import send_canary
from gateway.upstream.server_info import POOL_READERS, Pool
from tests.messages import user
from tests.parts import eventually

BODIES = {
    "chat/completions": {"messages": [user("Hello")]},
    "messages": {"messages": [user("Hello")], "max_tokens": 9},
    "completions": {"prompt": "Hello"},
    "embeddings": {"input": "Hello"},
    "rerank": {"query": "Hello", "documents": ["Hi"]},
}


async def deploy(rig, task):
    await rig.start(engines=0)
    engine = await rig.add_engine()
    status = EngineStatus(state="ready", url=engine.url)
    replica = HostedEngine(
        name="pool-0", deployment="pool", model="m", device="cpu", status=status, runtime="vllm"
    )
    lasting = Heartbeats(WORKERS.key, WORKERS.schema, lifetime_seconds=300)
    await rig.link.announce(lasting, "w", WorkerHeartbeat(name="w", host="h", engines=(replica,)))
    await rig.publish(
        destinations=(Destination(name="pool", hosted=True, task=task),),
        rules=(Rule(id=1, model_alias="mini", destination="pool"),),
    )
    await eventually(lambda: rig.gateways[0].healthy_endpoints("pool"))
    return engine


@pytest.mark.parametrize(
    ("task", "served"), [("embed", ["embeddings", "rerank"]), ("rerank", ["rerank"])]
)
async def test_other_routes_are_refused_with_the_right_one(rig, task, served):
    engine = await deploy(rig, task)
    for path, body in BODIES.items():
        answer = await rig.post({"model": "mini", **body}, path)
        assert answer.status == (200 if path in served else 400)
        assert path in served or answer.message.endswith(f"model. Call it at /v1/{served[0]}.")
    assert [each.path.removeprefix("/v1/") for each in engine.requests] == served


@pytest.mark.parametrize(("task", "path"), [("embed", "/v1/embeddings"), ("rerank", "/v1/rerank")])
async def test_a_test_request_never_chats(rig, task, path):
    engine = await deploy(rig, task)
    engine.refusal = 500, {"error": {"message": "broken"}}
    [endpoint] = rig.state.endpoints
    await send_canary(endpoint)
    assert engine.requests[0].path == path
    assert not [each for each in engine.requests if "completions" in each.path]


def test_the_one_block_that_vllm_gives_an_encoder_is_no_cache_to_queue_for():
    page = (
        b'vllm:cache_config_info{block_size="128",kv_cache_size_tokens="None",num_gpu_blocks="1"}'
    )
    assert POOL_READERS["/metrics"](page) == Pool()
