"""Whether the installed torch can run on a GPU, found out without importing it."""

import runpy
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from bus.presence import Device, Driver

# By CUDA's major version. A driver runs every minor version of its own and of earlier ones.
_OLDEST_DRIVER = {12: 525, 13: 580}
_OLDEST_CAPABILITY = {12: (5, 0), 13: (7, 5)}
_CUDA_12_INDEX = "https://download.pytorch.org/whl/cu126"


class TorchBuild(NamedTuple):
    version: str  # without a label such as +cpu
    cuda: int | None  # the major version; None for a CPU build


def installed_torch() -> TorchBuild | None:
    spec = find_spec("torch")
    if not spec or not spec.origin:
        return None
    facts = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    cuda = facts.get("cuda")
    return TorchBuild(facts["__version__"].split("+")[0], int(cuda.split(".")[0]) if cuda else None)


def torch_problem(torch: TorchBuild | None, driver: Driver | None, gpu: Device) -> str:
    """Why an ACE engine cannot run on this GPU, and the way out, in one line. Empty if it can."""
    if not torch or not driver:
        return ""
    cause = _mismatch(torch.cuda or max(_OLDEST_DRIVER), driver, gpu)
    if torch.cuda and not cause:
        return ""
    ways_out = []
    if not torch.cuda:
        problem = f"torch {torch.version} is a CPU build, and cannot use {gpu.name}"
    else:
        problem = f"torch {torch.version} is built for CUDA {torch.cuda}, and {cause}"
        if driver.cuda[0] < torch.cuda:
            ways_out.append("update the driver")
    pip = [sys.executable, "-m", "pip", "install", "--force-reinstall", f"torch=={torch.version}"]
    if not cause:
        ways_out.append(f"run `{shlex.join(pip)}`")
    elif not _mismatch(12, driver, gpu):
        ways_out.append(f"run `{shlex.join([*pip, '--index-url', _CUDA_12_INDEX])}`")
    ways_out.append("start with --device cpu")
    advice = ", or ".join(ways_out)
    return f"{problem}. {advice[0].upper()}{advice[1:]}."


def _mismatch(cuda: int, driver: Driver, gpu: Device) -> str:
    oldest = _OLDEST_CAPABILITY.get(cuda, (0, 0))
    if gpu.capability and gpu.capability < oldest:
        has, needs = (".".join(map(str, each)) for each in (gpu.capability, oldest))
        return f"the {gpu.product} is too old: it has compute capability {has}, not {needs}"
    if driver.cuda[0] < cuda:
        needed = f"{_OLDEST_DRIVER[cuda]} or later" if cuda in _OLDEST_DRIVER else "a later one"
        return f"the NVIDIA driver {driver.version} is too old for that: it takes {needed}"
    return ""
