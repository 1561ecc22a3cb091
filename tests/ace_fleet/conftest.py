import pytest

from benchmarks.rig.running_fleet import RunningFleet
from tests.parts import MODEL


@pytest.fixture(scope="package")
def fleet_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fleet")


@pytest.fixture(scope="package")
def fleet(fleet_folder):
    """Two float32 engines with small caches. Each test keeps to a tenant of its own."""
    flags = [f"--model={MODEL}", "--engines=2", "--kv-tokens=2048", "--dtype=float32"]
    with RunningFleet(fleet_folder, *flags) as running:
        yield running
