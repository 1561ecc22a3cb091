"""No package can run code that came as data: no pickle, torch.load, eval or remote model code."""

import ast
import tomllib
from pathlib import Path

import pytest

from bus.tasks import celery_settings

CHECKOUT = Path(__file__).parents[1]
FORBIDDEN = (
    *("pickle", "_pickle", "cloudpickle", "dill", "joblib", "marshal", "shelve", "multiprocessing"),
    *("eval", "exec", "os.system", "torch.load", "torch.jit.load", "torch.hub"),
    *("yaml.load", "yaml.unsafe_load", "yaml.full_load", "jinja2.Environment", "jinja2.Template"),
)
SWITCHES = {"trust_remote_code", "allow_pickle", "shell"}


def findings(source):
    nodes = list(ast.walk(ast.parse(source)))
    imported = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {each.asname or each.name: module + each.name for each in node.names}
    names = set(imported.values())
    for node in nodes:
        if isinstance(node, ast.Call):
            first, dot, rest = ast.unparse(node.func).partition(".")
            names.add(imported.get(first, first) + dot + rest)
            switched = (each.arg for each in node.keywords if ast.unparse(each.value) != "False")
            names.update(SWITCHES.intersection(switched))
    banned = (*FORBIDDEN, *SWITCHES)
    return sorted(name for name in names if f"{name}.".startswith(tuple(f"{b}." for b in banned)))


@pytest.mark.parametrize(
    "source",
    [
        "import pickle",
        "from torch import load as read",
        "import torch as t; t.load(path)",
        "Model.from_pretrained(name, trust_remote_code=asked)",
        "import jinja2; jinja2.Environment()",
    ],
)
def test_the_search_finds_what_it_is_for(source):
    assert findings(source)


def test_no_package_loads_code_from_data():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    files = [path for package in packages for path in (CHECKOUT / package).rglob("*.py")]
    assert len(files) > 100
    assert all((CHECKOUT / package).is_dir() for package in packages)
    found = {path: names for path in files if (names := findings(path.read_text()))}
    # The GPU trial pickles its own calls, to its own child, over a pipe that has no name.
    isolation = found.pop(CHECKOUT / "kernels/ace_kernels/gpu/isolation.py")
    assert {name.partition(".")[0] for name in isolation} == {"multiprocessing"}
    assert found == {}


def test_celery_takes_only_signed_msgpack(secret):
    assert celery_settings("redis://localhost", secret)["accept_content"] == ["ace-signed"]
