"""Compile the C++ kernels for this CPU, once, into the user's cache."""

import contextlib
import fcntl
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ace_kernels.cpu.isa import ISAS, Isa

SOURCES = Path(__file__).parent / "native"
TIME_LIMIT_S = 300

# Without contraction, a sum rounds alike wherever the compiler inlines it.
FLAGS = ("-std=c++17", "-O2", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi")
LIBRARY_FLAGS = ("-shared", "-fPIC", "-pthread", "-fvisibility=hidden")


class BuildError(Exception):
    """The native kernels cannot be built or loaded on this machine."""


@dataclass(frozen=True, slots=True)
class Compiler:
    command: tuple[str, ...]
    definitions: str  # Its predefined macros, which name its version and the CPU's features.

    def isas(self) -> list[Isa]:
        """The instruction sets that this CPU can run, fastest first."""
        defined = set(self.definitions.split())
        return [isa for isa in ISAS if isa.macros <= defined]

    def build(self, isa: Isa, *, fixed_point: bool, main: Path = SOURCES / "library.cpp") -> Path:
        """A shared library of `main`, which may include the kernels' headers."""
        flags = [*FLAGS, *LIBRARY_FLAGS, *isa.flags, f"-DFIXED_POINT={int(fixed_point)}"]
        key = hashlib.sha256(repr((self, flags)).encode())
        for source in (main, *sorted(SOURCES.glob("*.h"))):
            key.update(source.read_bytes())
        try:
            library = cache_folder() / f"{isa.name}-{key.hexdigest()[:20]}.so"
            if not library.exists():
                _build_once(library, *self.command, *flags, f"-I{SOURCES}", str(main))
        except OSError as error:
            raise BuildError(f"the compiled kernels cannot be saved ({error})") from error
        return library


def _build_once(library: Path, *command: str) -> None:
    """Of engines that start together, one builds and the others wait for it."""
    with library.with_suffix(".lock").open("w") as lock:
        with contextlib.suppress(OSError):  # Without locks each builds, and the rename is atomic.
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
                built = Path(scratch) / library.name
                _run(*command, "-o", str(built))
                built.replace(library)


def find_compiler() -> Compiler:
    """The compiler that CXX names, or else the first of the usual ones."""
    named = os.environ.get("CXX", "").strip()
    found = next(filter(shutil.which, ("c++", "g++", "clang++")), None)
    if not (command := named or found):
        raise BuildError("no C++ compiler was found; install g++ or clang++")
    return _probe(tuple(shlex.split(command)))


@functools.cache
def _probe(command: tuple[str, ...]) -> Compiler:
    # Every 64-bit Arm has NEON, and some compilers for it refuse -march=native.
    native = ["-march=native"] if platform.machine() == "x86_64" else []
    return Compiler(command, _run(*command, *native, "-dM", "-E", "-x", "c++", os.devnull))


def cache_folder() -> Path:
    import platformdirs  # The GPU check imports this module on machines that lack it.

    folder = platformdirs.user_cache_path("ace-fleet") / "kernels"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else Path(_private_folder().name)


@functools.cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    """With a read-only home, each process compiles for itself."""
    return tempfile.TemporaryDirectory(prefix="ace-fleet-kernels-")


def _run(*command: str) -> str:
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=TIME_LIMIT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"the C++ compiler did not run ({error})") from error
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])
        raise BuildError(f"{command[0]} failed ({cause})")
    return done.stdout
