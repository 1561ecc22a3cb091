"""The pool's size follows the memory that is free."""

import pytest

from bus.catalog import EngineOptions
from workers.engine.errors import StartupError
from workers.engine.startup.sizing import Footprint, check_host_tier, pool_tokens
from workers.machine.memory import cgroup_rooms

GB = 1 << 30
MODEL = Footprint(weight_bytes=GB, slot_bytes={"full": 40_960})


def size(available, *, model=MODEL, neighbours=1, on_cpu=True, **options):
    return pool_tokens(model, EngineOptions(**options), available, neighbours, on_cpu=on_cpu)


def test_the_default_is_a_share_that_leaves_room_for_neighbours():
    assert size(64 * GB) == 65_536
    assert size(64 * GB, on_cpu=False) > 1_000_000
    assert 4 * GB < 4 * MODEL.total_bytes(size(8 * GB, neighbours=4)) < 8 * GB


@pytest.mark.parametrize(
    "model",
    [
        MODEL,
        Footprint(GB, {"full": 3_000, "window": 15_000}, window=512),
        Footprint(GB, {"full": 0, "window": 15_000}, window=512),
        Footprint(GB, {"full": 4_000, "state": 20_000_000}),
    ],
)
def test_a_fraction_of_free_memory_covers_the_pools_of_all_components(model):
    tokens = size(64 * GB, model=model, kv_fraction=0.25)
    assert model.slots(tokens).keys() == model.slot_bytes.keys()
    assert 0.249 < model.pool_bytes(tokens) / (64 * GB - model.total_bytes(0)) <= 0.25


def test_a_refusal_names_a_size_that_fits():
    with pytest.raises(StartupError, match=r"2,048 MB is available; lower --kv-tokens to 19648 "):
        size(2 * GB, kv_tokens=19_664)
    assert size(2 * GB, kv_tokens=19_648) == 19_648
    with pytest.raises(StartupError, match="smaller --model"):
        size(GB)
    with pytest.raises(StartupError, match="lower --host-kv-tokens to 26208 "):
        check_host_tier(MODEL, 30_000, GB)


def test_limits_of_both_cgroup_versions_and_of_parents_count(tmp_path):
    files = {
        "membership": "4:memory:/box\n1:cpu:/\n0::/pod/box\n",
        "pod/box/memory.max": "max",
        "pod/memory.max": "1000",
        "pod/memory.current": "700",
        "pod/memory.stat": "anon 500\ninactive_file 200\n",
        "memory/memory.limit_in_bytes": "900",
        "memory/memory.usage_in_bytes": "100",
        "memory/memory.stat": "total_inactive_file 50\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_rooms(tmp_path / "membership", tmp_path)) == [850, 500]
