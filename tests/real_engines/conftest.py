"""Real vLLM and llama.cpp servers, from the executables that VLLM and LLAMA_SERVER name."""

import os
import shutil
from pathlib import Path

import pytest

from tests.gateway.conftest import rig
from tests.real_engines import servers
from tests.real_engines.gguf_file import write_gguf

__all__ = ["rig"]


def _executable(variable):
    if not (given := os.environ.get(variable, "").strip()):
        pytest.skip(f"set {variable} to the engine's executable")
    found = shutil.which(Path(given).expanduser())
    assert found, f"{variable} is {given}, which is not an executable"
    return Path(found).absolute()


@pytest.fixture(scope="session")
def vllm_executable():
    return _executable("VLLM")


@pytest.fixture(scope="session")
def llama_server_executable():
    return _executable("LLAMA_SERVER")


@pytest.fixture(scope="session")
def gguf_file(llama_server_executable, model_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    write_gguf(model_folder, path)
    yield path
    path.unlink()


@pytest.fixture(scope="module", params=["llamacpp", "vllm"])
def server(request, tmp_path_factory):
    need, log = request.getfixturevalue, tmp_path_factory.mktemp(request.param) / "log"
    if request.param == "vllm":
        yield from servers.vllm(need("vllm_executable"), need("model_folder"), log).serve()
    else:
        yield from servers.llama_server(
            need("llama_server_executable"), need("gguf_file"), log
        ).serve()
