import pytest

from benchmarks.running_fleet import RunningFleet
from tests.parts import MODEL


@pytest.fixture(scope="package")
def fleet(tmp_path_factory):
    """Two float32 engines with small caches. Each test keeps to a tenant of its own."""
    flags = [f"--model={MODEL}", "--engines=2", "--kv-tokens=1024", "--dtype=float32"]
    with RunningFleet(tmp_path_factory.mktemp("fleet"), *flags) as running:
        yield running
