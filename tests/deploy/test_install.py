"""`deploy/install.py` with the real pip, on a stand-in project and indexes of stand-in wheels."""

import os
import shutil
import socket
import sys
import threading
import tomllib
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution, distributions

import pytest

from tests.deploy.tools import ROOT, passes

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or os.path.exists("/dev/nvidiactl"),  # noqa: PTH110
    reason="only Linux without a GPU takes the CPU build",
)

BACKEND = """
import shutil
def build_editable(folder, *_, **__):
    return shutil.copy("project-1-py3-none-any.whl", folder).rsplit("/")[-1]
"""


def wheel(folder, name, version, *headers):
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        "METADATA": ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *headers],
        "WHEEL": ["Wheel-Version: 1.0", "Root-Is-Purelib: true", "Tag: py3-none-any"],
        "RECORD": [],
    }
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for file, lines in files.items():
            archive.writestr(f"{name}-{version}.dist-info/{file}", "\n".join(lines))


@pytest.fixture
def indexes(tmp_path):
    """The address under which /pypi and /cpu are served."""
    root = tmp_path / "indexes"
    wheel(root / "pypi/torch", "torch", "2.13.0", "Requires-Dist: cuda", "Requires-Dist: sympy")
    wheel(root / "pypi/cuda", "cuda", "13")
    wheel(root / "pypi/sympy", "sympy", "1")
    for version in ("2.13.0+cpu", "2.14.0+cpu"):
        wheel(root / "cpu/torch", "torch", version, "Requires-Dist: sympy")
    handler = partial(SimpleHTTPRequestHandler, directory=root)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def install(tmp_path, indexes):
    """Runs the script, and returns what it printed and the versions that are then installed."""
    project, venv = tmp_path / "project", tmp_path / "venv"
    wheel(
        project, "project", "1", "Provides-Extra: engine", "Requires-Dist: torch; extra=='engine'"
    )
    (project / "deploy").mkdir()
    script = shutil.copy(ROOT / "deploy/install.py", project / "deploy")
    (project / "constraints.txt").write_text("torch==2.13.0\n")
    (project / "backend.py").write_text(BACKEND)
    (project / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    passes(sys.executable, "-m", "venv", "--without-pip", venv)
    [site] = venv.glob("lib/*/site-packages")
    (site / "pip").symlink_to(distribution("pip").locate_file("pip"))

    def run(*extras, cpu_index=f"{indexes}/cpu"):
        environment = {
            "PATH": str(tmp_path),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_NO_CACHE_DIR": "1",
            "PIP_INDEX_URL": f"{indexes}/pypi",
            "TORCH_CPU_INDEX": cpu_index,
        }
        printed = passes(venv / "bin/python", script, *extras, env=environment)
        found = {each.name: each.version for each in distributions(path=[str(site)])}
        assert found.pop("project")
        return printed, found

    return run


def test_without_an_engine_there_is_no_torch_and_with_one_later_no_cuda(install):
    assert install()[1] == {}
    assert install("engine")[1] == {"torch": "2.13.0+cpu", "sympy": "1"}


def test_a_machine_with_a_gpu_gets_cuda(install, tmp_path):
    (tmp_path / "nvidia-smi").touch(0o755)
    assert "cuda" in install("engine")[1]


@pytest.mark.slow
def test_an_index_that_never_answers_is_given_up_and_not_asked_again(install):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        index = f"http://127.0.0.1:{silent.getsockname()[1]}"
        printed, found = install("engine", cpu_index=index)
        assert f"{index} gave no CPU build" in printed
        assert found["torch"] == "2.13.0"
        assert index not in install("engine", cpu_index=index)[0]


def test_only_the_tests_ask_for_triton():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"] | {"": project["dependencies"]}
    assert [name for name, lines in extras.items() if "triton" in " ".join(lines)] == ["dev"]
