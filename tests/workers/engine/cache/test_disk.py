"""The disk tier outlives the engine, and whatever is wrong with it is only a miss."""

import errno
import os
import random
from hashlib import sha256

import pytest

from bus.cache import Flush
from bus.topics import FLUSHES
from radix_cache import FULL
from tests.workers.engine.bench import words
from tests.workers.engine.cache.parts import ROOMY, every_kind, flood, reuse, tiers_of
from workers.engine.cache.tiers.index import HEADER
from workers.engine.errors import StartupError
from workers.engine.reporting.cache_events import CacheReporter

PROMPT = words(1, 70)
MARKED = reuse(marks=((-5, 30), (6, 70)))


@pytest.fixture
def start(new_bench, tmp_path):
    def start(disk=ROOMY, identity="weights", **kind):
        config = {"disk": disk, "folder": tmp_path, "identity": identity}
        return new_bench(pages=16, config=config, **kind)

    return start


async def stopped(bench):
    await bench.run(PROMPT, reuse=MARKED)
    await bench.cache.close(60)
    return bench


async def cached_tokens(bench, prompt=PROMPT, **fields):
    return (await bench.run([*prompt, 900], reuse=reuse(**fields))).cached


@every_kind
async def test_a_clean_stop_saves_prefixes_and_marks_for_their_tenant(kind, start, tmp_path):
    before = await stopped(start(**kind))
    bench = start(**kind)
    assert tiers_of(bench) == {"disk"}
    assert bench.cache.marks.everything() == before.cache.marks.everything() != ()
    assert [await cached_tokens(bench, namespace="b:b"), await cached_tokens(bench)] == [0, 70]
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


async def test_other_weights_find_nothing_and_give_the_room_back(start, tmp_path):
    await stopped(start())
    bench = start(identity="other weights")
    assert (bench.cache.marks.everything(), (tmp_path / "full.kv").stat().st_size) == ((), 0)
    assert await cached_tokens(bench) == 0


async def test_a_small_disk_keeps_the_most_recent(start):
    bench = start({FULL: 128})
    for first in range(4):
        await bench.run(words(first, 60))
    await bench.cache.close(60)
    bench = start({FULL: 128})
    assert [await cached_tokens(bench, words(first, 60)) for first in (3, 2, 0)] == [60, 60, 0]


async def test_a_stop_without_time_keeps_what_was_on_disk_already(start):
    bench = start()
    await bench.run(PROMPT)
    await flood(bench)
    await bench.run(words(2, 50))
    await bench.cache.close(0)
    bench = start()
    assert [await cached_tokens(bench), await cached_tokens(bench, words(2, 50))] == [70, 0]


async def test_a_tier_that_shrank_keeps_what_still_fits(start):
    bench = start()
    for first in range(3):
        await bench.run(words(first, 60))
    await bench.cache.close(60)
    bench = start({FULL: 128})
    assert bench.cache.tree.pool(tier=bench.cache.copier.tiers[0]).used == 120


async def test_an_index_older_than_its_slots_gives_misses(start, tmp_path):
    """As after a crash."""
    await stopped(start({FULL: 128}))
    old_index = (tmp_path / "index").read_bytes()
    bench = start({FULL: 128})
    await flood(bench)
    await bench.cache.close(60)
    (tmp_path / "index").write_bytes(old_index)
    assert await cached_tokens(start({FULL: 128})) == 0


async def test_a_flush_reaches_the_index_at_once(start, tmp_path):
    await stopped(start())
    bench = start()
    bench.cache.flush(None)
    bench.cache.copier.wait(bench.cache.copier.last_job_id)
    assert b"a:a" not in (tmp_path / "index").read_bytes()


async def test_a_flush_while_the_engine_is_down_is_applied_at_its_start_and_only_once(start, link):
    async def caught_up():
        bench = start()
        await CacheReporter(
            bench.engine, link, endpoint="e", boot_id="b", deployment="d"
        ).catch_up()
        return bench

    await stopped(start())
    await link.publish(FLUSHES, [Flush(destination="d")])
    bench = await caught_up()
    assert await cached_tokens(bench) == 0

    await stopped(bench)
    await link.publish(FLUSHES, [Flush(destination="another"), Flush(tenant="another")])
    assert await cached_tokens(await caught_up()) == 70


DAMAGE = {
    "gone": lambda path: path.unlink(),
    "torn": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "foreign": lambda path: path.write_bytes(random.Random(0).randbytes(path.stat().st_size)),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("name", ["index", "full.kv", "window.kv", "state.kv"])
async def test_a_damaged_file_is_a_miss(name, damage, start, tmp_path):
    await stopped(start(window=20, states=24))
    damage(tmp_path / name)
    bench = start(window=20, states=24)
    assert await cached_tokens(bench) < 70
    assert await cached_tokens(bench, [*PROMPT, 900]) == 71


async def test_a_full_disk_costs_only_its_hits(start, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    bench = start()
    await bench.run(PROMPT, reuse=MARKED)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", no_room)
        await flood(bench)
    assert bench.cache.marks.everything() == ()
    assert await cached_tokens(bench) == 0
    await flood(bench)
    assert await cached_tokens(bench, [*PROMPT, 900]) == 71


async def test_two_engines_cannot_share_a_folder(start):
    start()
    with pytest.raises(StartupError, match="Another engine keeps its disk tier in"):
        start()


@pytest.mark.parametrize("sealed", [False, True], ids=["as is", "with a right checksum"])
async def test_no_mutation_of_the_index_breaks_an_engine(sealed, start, tmp_path):
    bench = start(window=20, states=24)
    for branch in (5, 9):
        await bench.run(
            [*words(1, branch), 901, 902], reuse=reuse(marks=((1, 3), (branch, branch)))
        )
    await bench.cache.close(60)
    index, rng, restored = (tmp_path / "index").read_bytes(), random.Random(1), 0
    for _ in range(120):
        data = bytearray(index)
        at = rng.randrange(len(data))
        data[at : at + rng.choice([1, 1, 1, 4, len(data)])] = rng.randbytes(
            rng.choice([1, 1, 0, 4])
        )
        if sealed:
            body = data[len(HEADER) + 32 :]
            data = HEADER + sha256(body).digest() + body
        (tmp_path / "index").write_bytes(data)
        bench = start(window=20, states=24)
        bench.cache.audit()
        bench.cache.marks.everything()
        restored += data != index and bench.cache.tree.node_count > 0
        await bench.cache.close(0)
    assert (restored > 0) == sealed


async def test_no_mutation_of_the_slots_reaches_a_reply(start, tmp_path):
    await stopped(start(window=20, states=24))
    files = {path: path.read_bytes() for path in sorted(tmp_path.iterdir())}
    rng, found = random.Random(2), set()
    for _ in range(25):
        for path, data in files.items():
            path.write_bytes(data)
        path = rng.choice([path for path in files if path.suffix == ".kv"])
        data = bytearray(files[path])
        at = rng.randrange(len(data))
        data[at : at + rng.choice([1, 16, len(data)])] = rng.randbytes(rng.choice([0, 1, 16]))
        path.write_bytes(data)
        bench = start(window=20, states=24)
        found.add(await cached_tokens(bench))  # the stand-in model fails on any wrong slot
        await bench.cache.close(0)
    assert min(found) < 70
