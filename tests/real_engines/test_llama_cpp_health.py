"""llama.cpp under load: a full pool is no overflow, and its counter shows progress."""

import asyncio

import pytest

from benchmarks.peers import servers
from bus.catalog import Destination
from gateway.upstream.server_info import read_metrics
from tests.messages import user
from tests.parts import eventually
from tests.real_engines.conftest import START_SECONDS, WINDOW

pytestmark = pytest.mark.timeout(2 * START_SECONDS)


@pytest.fixture(scope="module")
def shared_pool(llama_server_executable, gguf_file, tmp_path_factory):
    flags = ["--ctx-size", WINDOW, "--parallel", 4, "--kv-unified", "--metrics"]
    folder = tmp_path_factory.mktemp("shared-pool")
    with servers.llama_server(llama_server_executable, gguf_file, folder, 1, *flags) as server:
        yield server


@pytest.fixture
async def endpoint(rig, shared_pool):
    await rig.publish(destinations=(Destination(name="pool", endpoints=(shared_pool.url,)),))
    await rig.add_gateway()
    return next(iter(rig.state.endpoints))


async def test_prompts_that_fill_the_pool_together_are_not_told_that_they_are_too_long(
    rig, endpoint
):
    prompts = [user(f"{word} " * (WINDOW // 5)) for word in ("one", "two", "three", "four")]
    long_reply = {"max_tokens": WINDOW // 4, "ignore_eos": True}
    answers = await asyncio.gather(*(rig.chat(each, **long_reply) for each in prompts))
    codes = {answer.json["error"]["code"] for answer in answers if answer.status != 200}
    assert codes == {"engine_busy"}
    assert endpoint.health.up
    assert (await rig.chat(prompts[0], max_tokens=1)).status == 200


async def test_its_counter_rises_with_its_work(rig, endpoint):
    async def progress():
        _, page = await endpoint.transport.fetch("/metrics", None, seconds=30, limit=1 << 20)
        return read_metrics(page, endpoint.dialect.progress_counters).progress

    before = await progress()
    await rig.chat(max_tokens=2)
    assert await progress() > before


async def test_it_states_its_slots(endpoint):
    assert await eventually(lambda: endpoint.slots) == 4
