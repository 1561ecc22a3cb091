import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from bus.presence import EngineFigures, EngineStatus, HostedEngine, WorkerHeartbeat
from bus.secret import credential_digest
from tests.parts import eventually
from tests.workers.hosting import placement
from workers.machine.ports import bind
from workers.metrics import worker_families
from workers.monitoring import monitored


def values(families):
    samples = (sample for family in families for sample in family.samples)
    return {(each.name, *sorted(each.labels.values())): each.value for each in samples}


async def test_only_a_token_of_the_catalog_reads_a_workers_metrics(worker):
    listener = bind("127.0.0.1", 0)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    async with monitored(worker.agent, listener), aiohttp.ClientSession(url) as session:

        async def get(path, token=""):
            async with session.get(path, headers={"Authorization": f"Bearer {token}"}) as reply:
                return reply.status, await reply.text()

        digests = (credential_digest("reader"),)
        await worker.rig.publish(placements=(placement(),), token_digests=digests)
        await worker.reach("ready")
        assert [(await get(path))[0] for path in ("/healthz", "/readyz")] == [200, 200]
        assert [(await get("/metrics", token))[0] for token in ("", "other")] == [401, 401]
        found = values(text_string_to_metric_families((await get("/metrics", "reader"))[1]))
        assert found["ace_engine_ready", "pool", "pool-0", "w"] == 1
        assert found["ace_worker_engines", "ready", "w"] == 1

        await worker.rig.publish(token_digests=())
        await eventually(lambda: not worker.agent.catalog.token_digests)
        assert (await get("/metrics", "reader"))[0] == 401


def test_an_engines_stats_become_series():
    figures = EngineFigures(waiting_requests=3, cached_tokens=70, kv_used_tokens={"host": 512})
    status = EngineStatus(state="ready", figures=figures)
    engine = HostedEngine(name="e", deployment="d", model="m", device="cpu", status=status)
    found = values(worker_families([WorkerHeartbeat(name="w", host="h", engines=(engine,))]))
    assert found["ace_engine_waiting_requests", "d", "e", "w"] == 3
    assert found["ace_engine_cached_tokens_total", "d", "e", "w"] == 70
    assert found["ace_engine_kv_used_tokens", "d", "e", "host", "w"] == 512
