import socket

from ace_fleet.doctor.running import FleetState, check_fleet
from benchmarks.rig.process import free_port
from bus.catalog import Catalog, Placement
from bus.presence import (
    EndpointStatus,
    EngineStatus,
    GatewayHeartbeat,
    HostedEngine,
    WorkerHeartbeat,
)
from bus.topics import CATALOG
from tests.ace_fleet.command import ace_fleet, doctor
from tests.parts import SECRET_KEY
from tests.upgrade.frozen import sql, thaw

OF_THE_MACHINE = {"memory", "disk", "compiler", "gpu"}


def test_a_running_up_is_in_order(fleet, fleet_folder):
    said = ace_fleet("doctor", f"--data-dir={fleet_folder / 'data'}")
    passed = {line.split()[1] for line in said.splitlines() if line.startswith("ok")}
    assert passed >= {"secret", "database", "redis", "catalog", "gateways", "workers", "clocks"}


def test_before_a_first_start_it_writes_nothing_and_finds_what_is_in_the_way(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = f"--data-dir={tmp_path / 'new'}", f"--port={taken.getsockname()[1]}"
        found = doctor(*flags, status=1, CXX=str(tmp_path / "no-compiler"))
    assert found.keys() - OF_THE_MACHINE == {"port"}
    assert "--port" in found["port"]
    assert found["compiler"].startswith("warn")
    assert not list(tmp_path.iterdir())


def test_a_database_with_another_secret_or_with_migrations_to_come(tmp_path):
    data = thaw("0.1.0", tmp_path / "data")
    role = "--role=control", f"--data-dir={data}"
    found = doctor(*role, status=1, ACE_SECRET_KEY=SECRET_KEY)
    assert "another ACE_SECRET_KEY" in found["database"]
    assert "REDIS_URL" in found["redis"]
    sql(data, "DELETE FROM django_migrations WHERE app = 'sessions'")
    found = doctor(*role, status=1, ACE_SECRET_KEY=(data / "secret_key").read_text())
    assert "ace-fleet backup" in found["migrations"]


async def test_a_gateway_with_no_redis_no_catalog_or_another_secret(link, redis_url):
    def found(url=redis_url, secret=SECRET_KEY):
        return doctor("--role=gateway", status=1, REDIS_URL=url, ACE_SECRET_KEY=secret)

    said = found(url=f"redis://:hunter2@127.0.0.1:{free_port()}")["redis"]
    assert "does not answer" in said
    assert "hunter2" not in said
    assert "ace-fleet control" in found()["catalog"]
    await link.publish(CATALOG, [Catalog()])
    assert "same ACE_SECRET_KEY" in found(secret="the secret of another fleet")["catalog"]
    assert "ace-fleet gateway" in found()["gateways"]


def test_it_names_each_process_that_is_absent_stale_failed_cut_off_or_on_another_time():
    down = EndpointStatus(url="http://127.0.0.1:9", destination="d", healthy=False, detail="Shut.")
    failed = EngineStatus(state="failed", detail="No such model.")
    engine = HostedEngine(name="d-0", deployment="d", model="m", device="cpu", status=failed)
    placement = Placement(name="d-1", deployment="d", worker="gone", model="m")
    state = FleetState(
        now=1000,
        own_clock=1001,
        published=True,
        catalog=Catalog(version="new", placements=(placement,)),
        gateways=[GatewayHeartbeat(name="g", catalog_version="old", endpoints=(down,), at=998)],
        workers=[WorkerHeartbeat(name="w", host="h", engines=(engine,), at=1090)],
    )
    problems = [each for each in check_fleet(state) if each.level != "ok"]
    assert [each.detail for each in problems] == [
        "g is not on the latest catalog.",
        "Engines are placed on gone, which is absent.",
        "Engine d-0 is failed. No such model.",
        "The clock of worker w is 90 s ahead of Redis's.",
        "http://127.0.0.1:9 is down for g: Shut.",
    ]
    assert "--advertise" in problems[-1].fix
