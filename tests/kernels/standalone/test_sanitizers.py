"""The kernels stay within their buffers, and read a shared prefix once. See main.cpp."""

from dataclasses import replace

import pytest

from ace_kernels.cpu.compiler import find_compiler
from ace_kernels.cpu.isa import ISAS, Isa
from tests.kernels.standalone import assert_agree, build, run

SANITIZED = ("-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
# Any CPU can run AVX-512's vector width and tile in portable code.
WIDE = Isa("wide", "PORTABLE", ISAS[0].lanes, ISAS[0].tile_rows, ISAS[0].tile_vectors)


def sanitized(folder, isa, fixed_point):
    program = build(folder, isa, *SANITIZED, fixed_point=fixed_point)
    return run(program, "3", env={"ASAN_OPTIONS": "detect_leaks=0"})  # That needs ptrace.


@pytest.fixture(scope="module")
def fastest(tmp_path_factory):
    return sanitized(tmp_path_factory.mktemp("fastest"), find_compiler().isas()[0], True)


@pytest.mark.slow
def test_the_widest_tile_is_clean_and_agrees_with_this_cpus_isa(tmp_path, fastest):
    rounding_alike = replace(WIDE, winograd=find_compiler().isas()[0].winograd)
    assert_agree(sanitized(tmp_path, rounding_alike, True), fastest, 5e-3)


def test_float32_is_clean_and_agrees_with_fixed_point(tmp_path, fastest):
    assert_agree(sanitized(tmp_path, find_compiler().isas()[0], False), fastest, 2e-2)
