"""Build main.cpp for any ISA, and compare what two builds print."""

import subprocess
from pathlib import Path

import numpy as np

from ace_kernels.cpu.compiler import FLAGS, SOURCES, find_compiler

MAIN = Path(__file__).with_name("main.cpp")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout


def build(folder, isa, *flags, fixed_point, compiler=None):
    program = folder / isa.name
    flags = [*FLAGS, *isa.flags, f"-DFIXED_POINT={int(fixed_point)}", "-pthread", *flags]
    run(*(compiler or find_compiler().command), *flags, f"-I{SOURCES}", MAIN, "-o", program)
    return program


def assert_agree(printed, expected, tolerance):
    actual, expected = (np.frombuffer(each, np.float32) for each in (printed, expected))
    assert actual.shape == expected.shape
    assert expected.std() > 0.5
    assert abs(actual - expected).max() <= tolerance
