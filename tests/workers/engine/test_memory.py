"""The pool's size follows the memory that is free."""

import pytest

from workers.engine.errors import StartupError
from workers.engine.startup.memory import Footprint, cgroup_rooms, pool_tokens

GB = 1 << 30
MODEL = Footprint(weight_bytes=GB, token_bytes=40_960)


def test_the_default_is_a_share_that_leaves_room_for_neighbours():
    assert pool_tokens(MODEL, None, 64 * GB, 1, on_cpu=True) == 65_536
    assert pool_tokens(MODEL, None, 64 * GB, 1, on_cpu=False) > 1_000_000
    tokens = pool_tokens(MODEL, None, 8 * GB, 4, on_cpu=True)
    assert 4 * GB < 4 * (MODEL.weight_bytes + tokens * MODEL.token_bytes) < 7 * GB


def test_a_refusal_names_a_size_that_fits():
    with pytest.raises(StartupError, match=r"2,048 MB is available; lower --kv-tokens to 19660 "):
        pool_tokens(MODEL, 19_661, 2 * GB, 1, on_cpu=True)
    assert pool_tokens(MODEL, 19_660, 2 * GB, 1, on_cpu=True) == 19_660
    with pytest.raises(StartupError, match="smaller --model"):
        pool_tokens(MODEL, None, GB, 1, on_cpu=True)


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
