import pytest

from tests.gateway.conftest import rig
from tests.workers.fake_nvml import nvml, nvml_library
from tests.workers.fake_program import install
from tests.workers.hosting import hosting

__all__ = ["nvml", "nvml_library", "rig"]


@pytest.fixture
async def worker(rig, tmp_path):
    """It allows vLLM and SGLang, each played by a mock engine."""
    allowed = {name: install(tmp_path, name) for name in ("vllm", "sglang")}
    async with hosting(rig, allowed) as worker:
        yield worker
