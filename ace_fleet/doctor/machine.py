"""Checks of this machine: what is installed, and what is free."""

import os
import platform
import shutil
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import psutil
from click import ClickException

from ace_fleet.doctor.findings import CheckOptions, Finding, fail, ok, refused, warn
from ace_fleet.environment import setting
from ace_fleet.installation import DISTRIBUTION, install_engine_extra
from ace_fleet.launch.listener import listen
from workers.machine.devices import Devices, count_cores
from workers.machine.engine_extra import missing_engine_modules

_GB = 10**9
_ENGINE_MEMORY = 2 * _GB  # the default model, and a small cache
_LOW_DISK, _NO_DISK = 2 * _GB, _GB // 10


def python() -> Finding:
    here = f"ACE Fleet {version(DISTRIBUTION)} on Python {platform.python_version()}"
    return ok("python", f"{here}, in {sys.prefix}.")


def engine(*, needed: bool) -> Iterator[Finding]:
    if missing := missing_engine_modules():
        yield (fail if needed else warn)(
            "extra",
            f"The built-in engine lacks {', '.join(missing)}.",
            f"Unless you bring engines of your own, run `{install_engine_extra()}`.",
        )
        return
    yield ok("extra", f"The engine is installed, with torch {version('torch')}.")
    yield _compiler()
    yield _gpu()


def _compiler() -> Finding:
    from ace_kernels.cpu.compiler import BuildError, find_compiler

    try:
        return ok("compiler", f"The CPU kernels build with {find_compiler().command[0]}.")
    except BuildError as error:
        fix = "Install g++ or clang++, or name one in CXX."
        return warn("compiler", f"Engines on the CPU will be slow: {error}.", fix)


def _gpu() -> Finding:
    found = Devices("cpu" if setting("ACE_DEVICE") == "cpu" else "auto")
    devices = found.names
    if found.gpu_problem():
        detail, _, fix = found.gpu_problem().partition(". ")
        return fail("gpu", f"{detail}.", fix)
    if devices == ("cpu",):
        return ok("gpu", f"None is visible, so engines share {count_cores()} CPU cores.")
    import torch

    if not torch.cuda.is_available():
        fix = "Run `nvidia-modprobe -u -c=0` as root, or start with --device cpu."
        return fail("gpu", f"torch {torch.__version__} cannot use {', '.join(devices)}.", fix)
    return ok("gpu", f"{', '.join(devices)}, with CUDA {torch.version.cuda}.")


def memory(*, hosts_engines: bool) -> Finding:
    found = psutil.virtual_memory()
    detail = f"{found.available / _GB:.1f} of {found.total / _GB:.1f} GB are available."
    if found.available < (_ENGINE_MEMORY if hosts_engines else _ENGINE_MEMORY // 8):
        return warn("memory", detail, "Free some, or lower --kv-tokens and --host-kv-tokens.")
    return ok("memory", detail)


def disk(folder: Path) -> Finding:
    nearest = next(filter(os.path.exists, (folder, *folder.parents)))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        fix = "Run as its owner, or pass another --data-dir."
        return fail("disk", f"{nearest} is not a folder that this user can write to.", fix)
    free = shutil.disk_usage(nearest).free
    detail = f"{free / _GB:.1f} GB are free for {folder}."
    if free < _LOW_DISK:
        fix = "Free some, keep requests for fewer days, or lower --disk-kv-tokens."
        return (fail if free < _NO_DISK else warn)("disk", detail, fix)
    return ok("disk", detail)


def port(options: CheckOptions) -> Finding:
    """Checks that the port is free. For a single role it only warns: that role may hold it."""
    try:
        listen(options.host, options.port).close()
    except ClickException as error:
        found = refused("port", error.message)
        if options.role == "up":
            return found
        return warn("port", found.detail, f"All is well if this {options.role} has it. {found.fix}")
    return ok("port", f"Port {options.port} on {options.host} is free.")
