"""Installs this checkout into the Python that runs this file: `install.py [EXTRA …]`.

PyPI's torch for Linux brings gigabytes of CUDA. A machine with no GPU gets PyTorch's CPU build
first, if its index answers; the install of the `engine` extra then finds torch in place.
"""

import os
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
PROBE_SECONDS = 5
_GPU_FILES = ("/proc/driver/nvidia", "/dev/nvidiactl")


def has_gpu() -> bool:
    """Under WSL only nvidia-smi shows one."""
    return bool(shutil.which("nvidia-smi")) or any(map(os.path.exists, _GPU_FILES))


def has_pinned_torch() -> bool:
    """In any build: one that is already here is not replaced."""
    pins = (CHECKOUT / "constraints.txt").read_text().split()
    return any(
        f"torch=={each.version.split('+')[0]}" in pins for each in distributions(name="torch")
    )


def answers(index: str) -> bool:
    """Asks in a child process, since a socket's timeout does not bound DNS or several addresses."""
    ask = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1])"
    command = [sys.executable, "-c", ask, f"{index}/torch/"]
    try:
        subprocess.run(command, capture_output=True, timeout=PROBE_SECONDS, check=True)
    except subprocess.SubprocessError:
        return False
    return True


def pip_install(*arguments: str) -> int:
    pip = [sys.executable, "-m", "pip", "install", "--constraint", "constraints.txt"]
    return subprocess.run([*pip, *arguments], cwd=CHECKOUT, check=False).returncode


def install_cpu_torch() -> None:
    """Without its dependencies, which the usual index then gives at the tested versions."""
    index = (os.environ.get("TORCH_CPU_INDEX") or CPU_INDEX).strip().rstrip("/")
    if not answers(index) or pip_install("--no-deps", "--index-url", index, "torch"):
        print(
            f"{index} gave no CPU build of torch, so pip takes the usual one, which on PyPI "
            "brings 2.8 GB of CUDA. Set TORCH_CPU_INDEX to a mirror, or pass ARGS=--no-engine.",
            flush=True,
        )


def main(extras: list[str]) -> int:
    if "engine" in extras and sys.platform == "linux" and not has_gpu() and not has_pinned_torch():
        install_cpu_torch()
    return pip_install("--editable", f".[{','.join(extras)}]" if extras else ".")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
