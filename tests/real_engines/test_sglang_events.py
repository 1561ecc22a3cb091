"""SGLang needs a GPU, so its own recorder and publisher of KV events are run without a model.

SGLANG_SOURCE names the folder `sglang` of its unpacked wheel.
"""

import asyncio
import importlib.util
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from bus.cache import request_tag
from bus.catalog import ProgramOptions
from bus.topics import TREES
from fleet.live.mirror import TreeMirror
from tests.parts import eventually
from workers.kv_events.reporter import KVEventReporter
from workers.runtimes import sglang
from workers.runtimes.command import ServerArgs

NEEDS_A_MODEL = (
    "runtime_context",
    "utils.network",
    "managers.req_types",
    "mem_cache.storage_key_binding",
)


@pytest.fixture
def theirs(monkeypatch):
    """Its modules `kv_events` and `events`."""
    if not (source := os.environ.get("SGLANG_SOURCE", "").strip()):
        pytest.skip("set SGLANG_SOURCE to the folder `sglang` of its unpacked wheel")
    hashing = MagicMock(
        compute_node_event_hash_values=lambda node, _: node.event_hash_value,
        hash_str_to_int64=lambda text: hash(text),
    )
    for name, module in (
        dict.fromkeys(NEEDS_A_MODEL, MagicMock()) | {"mem_cache.utils": hashing}
    ).items():
        monkeypatch.setitem(sys.modules, f"sglang.srt.{name}", module)

    def load(name):
        path = Path(source, "srt", *name.split(".")).expanduser().with_suffix(".py")
        spec = importlib.util.spec_from_file_location(f"sglang.srt.{name}", path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
        return module

    return load("disaggregation.kv_events"), load("mem_cache.events")


class Key(SimpleNamespace):
    def __len__(self):
        return len(self.token_ids) - self.is_bigram


def node(parent, name, tokens, page, is_bigram):
    key = Key(token_ids=list(range(tokens + is_bigram)), is_bigram=is_bigram, extra_key=None)
    key.cache_salt = key.request_cache_salt = "a tenant's salt"
    hashes = [f"{name} {number}" for number in range(tokens // page)]
    return SimpleNamespace(parent=parent, key=key, hash_value=hashes, event_hash_value=hashes)


@pytest.mark.parametrize(("page", "is_bigram"), [(1, False), (1, True), (64, False)])
async def test_two_ranks_with_a_host_tier(theirs, link, tmp_path, monkeypatch, page, is_bigram):
    wire, recording = theirs
    monkeypatch.chdir(tmp_path)
    server = ServerArgs(
        model="org/model",
        options=ProgramOptions(task="generate"),
        host="127.0.0.1",
        port=1,
        on_cpu=False,
        threads=1,
        api_key="key",
    )
    arguments = sglang.command(server).arguments
    config = arguments[arguments.index("--kv-events-config") + 1]
    publishers = [wire.EventPublisherFactory.create(config, rank) for rank in (0, 1)]
    recorder = recording.KVCacheEventRecorder(enabled=True, page_size=page)

    def publish(rank=0):
        publishers[rank].publish(wire.KVEventBatch(ts=0.0, events=recorder.take()))

    async def shows(*expected):
        async def is_shown():
            mirror = TreeMirror("", exact=True)
            for _, [report] in await link.oldest(TREES, 100):
                mirror.apply(report, whole=report.whole)
            nodes = mirror.nodes.values()
            return sorted((it.tenant, it.tokens, it.tier) for it in nodes) == sorted(expected)

        await eventually(is_shown)

    root = SimpleNamespace(parent=None)
    rules = node(root, "rules", 640, page, is_bigram)
    first, second = (node(rules, name, 128, page, is_bigram) for name in ("first", "second"))
    for each in (rules, first):  # before anyone listens, so only a replay brings them
        recorder.record_store(each, session_id=request_tag("req_1", "acme"))
    publish()
    reporter = KVEventReporter(link, tmp_path, "http://engine", "sglang")
    reporting = asyncio.create_task(reporter.run())
    try:
        await shows(("acme", 768, "device"))
        recorder.record_store(second, session_id=request_tag("req_2", "acme"))
        for _ in range(2):
            recorder.record_store(first, medium=wire.StorageMedium.CPU)
        recorder.record_remove(first)
        publish()
        recorder.record_store(rules, session_id=request_tag("req_3", "acme"))
        publish(rank=1)
        shared = ("acme", 640, "device")
        await shows(shared, shared, ("acme", 128, "host"), ("acme", 128, "device"))

        recorder.record_remove(first, medium=wire.StorageMedium.CPU)
        recorder.record_remove(second)
        publish()
        await shows(shared, shared)
        recorder.record_all_cleared()
        publish(rank=1)
        await shows(shared)
        assert not reporting.done()
    finally:
        reporting.cancel()
        await asyncio.wait([reporting])
        for publisher in publishers:
            publisher.shutdown()
