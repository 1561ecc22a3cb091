"""A worker runs real vLLM and llama.cpp, and the gateway speaks each one's dialect to them."""

import asyncio

import pytest

from benchmarks.peers.servers import VLLM_ENVIRONMENT
from bus.catalog import Skills
from fleet.endpoints.connection_test import examine
from tests.gateway.rig import dev_key, prose
from tests.messages import system, user
from tests.parts import eventually
from tests.real_engines.conftest import START_SECONDS
from tests.workers.hosting import hosting, placement

KV_TOKENS = 2048


@pytest.fixture(params=["llamacpp", "vllm"])
def deployed(request, monkeypatch):
    need = request.getfixturevalue
    if request.param == "llamacpp":
        executable, model, options = need("llama_server_executable"), need("gguf_file"), {}
    else:
        for name in ("GLOO_SOCKET_IFNAME", "HF_HUB_OFFLINE"):
            monkeypatch.setenv(name, VLLM_ENVIRONMENT[name])
        executable, model = need("vllm_executable"), need("model_folder")
        options = {"dtype": "float32", "eager": True, "tool_parser": "hermes"}
    options |= {"kv_tokens": KV_TOKENS, "max_running": 2}
    return executable, placement(model=str(model), runtime=request.param, **options)


@pytest.mark.timeout(START_SECONDS + 300)
async def test_it_is_started_locked_cached_and_stopped(rig, deployed):
    executable, wanted = deployed
    async with hosting(rig, {wanted.runtime: executable}) as worker:
        await worker.want(wanted)

        async def settled():
            return [e for e in await worker.engines() if e.status.state in ("ready", "failed")]

        [engine] = await eventually(settled, START_SECONDS)
        assert engine.status.state == "ready", await worker.log()
        await worker.served()
        await rig.publish(keys=(dev_key(), dev_key("off", 2, skills=Skills(False, False))))

        messages = [system(prose("rules", 900)), user("Hello.")]
        body = {"model": "chat", "messages": messages, "max_tokens": 4}
        async with rig.http.post(f"{engine.status.url}/v1/chat/completions", json=body) as keyless:
            assert keyless.status == 401
        assert (await rig.post(body)).status == 200
        assert (await rig.post(body)).cached >= 128
        assert (await rig.post(body, key="off")).cached == 0

        [endpoint] = rig.state.endpoints
        found = await examine(endpoint.address)
        assert (found.engine, found.reuses_prefix, found.advice) == (wanted.runtime, True, [])
        assert found.max_model_len <= KV_TOKENS + 128
        assert rig.secret.program_key("pool") not in await worker.log()

        long = body | {"stream": True, "max_tokens": 40, "ignore_eos": True}
        asking = asyncio.create_task(rig.post(long))
        await eventually(lambda: rig.state.in_flight.busy)
        await worker.want()
        assert (await asking).events[-1] == "[DONE]"
        await worker.reach()
