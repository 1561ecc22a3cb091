import stat

from msgspec import structs

from bus.catalog import EngineOptions, Placement
from bus.secret import Secret
from tests.parts import eventually
from tests.workers.hosting import hosting
from workers.machine.kv_folders import KvFolders


def on_disk(name="pool-0", worker="w"):
    options = EngineOptions(disk_kv_tokens=4096)
    return Placement(name=name, deployment="pool", worker=worker, model="/absent", options=options)


def test_any_name_gets_a_private_folder_of_its_own_and_the_same_one_again(tmp_path, secret):
    data = tmp_path / "data"
    names = ["../../up", "a/b", "a_b", "A_B", "é" * 220]
    made = [KvFolders(data, "w", secret).make(on_disk(name)) for name in names]
    assert len({str(folder).lower() for folder in made}) == len(names)
    assert {folder.resolve().parents[2] for folder in made} == {data}
    assert {stat.S_IMODE(each.stat().st_mode) for each in (data, *data.rglob("*"))} == {0o700}
    assert KvFolders(data, "w", secret).make(on_disk(names[0])) == made[0]


def test_a_worker_removes_its_own_unused_folders_and_no_others(tmp_path, secret):
    mine = KvFolders(tmp_path, "w", secret)
    kept, gone, turned_off = (mine.make(on_disk(name)) for name in "abc")
    neighbours = KvFolders(tmp_path, "other", secret).make(on_disk())
    strangers = KvFolders(tmp_path, "w", Secret("the secret of another fleet")).make(on_disk())
    mine.keep_only([on_disk("a"), structs.replace(on_disk("c"), options=EngineOptions())])
    assert all(each.exists() for each in (kept, neighbours, strangers))
    assert not any(each.exists() for each in (gone, turned_off))


async def test_a_folder_outlasts_its_worker_but_not_its_deployment(rig):
    async with hosting(rig, {}) as worker:
        await worker.want(on_disk())
        [folder] = await eventually(lambda: list(worker.data_dir.glob("kv/*/*")))
        await worker.want()
        await eventually(lambda: not folder.exists())

        await worker.want(on_disk())
        await eventually(folder.exists)
        await worker.stop()
        assert folder.exists()
