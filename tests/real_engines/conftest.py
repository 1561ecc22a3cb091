"""Real vLLM and llama.cpp servers, from the executables that VLLM and LLAMA_SERVER name."""

import os
import shutil
from pathlib import Path

import pytest

from benchmarks.peers import servers
from benchmarks.peers.gguf_file import write_gguf
from tests.gateway.conftest import rig

__all__ = ["rig"]

WINDOW = 1024
START_SECONDS = 600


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
    need, folder = request.getfixturevalue, tmp_path_factory.mktemp(request.param)
    if request.param == "vllm":
        flags = ["--max-model-len", WINDOW, "--dtype=float32", "--enforce-eager"]
        flags += ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
        server = servers.vllm(need("vllm_executable"), need("model_folder"), folder, 1, *flags)
    else:
        flags = ["--ctx-size", WINDOW, "--parallel", 1]
        server = servers.llama_server(
            need("llama_server_executable"), need("gguf_file"), folder, 1, *flags
        )
    with server:
        yield server
