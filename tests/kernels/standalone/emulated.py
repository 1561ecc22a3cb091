"""Run the machine code of the ISAs that this CPU may lack. It takes minutes, so only by name:

apt-get install bochs bochs-term bochsbios vgabios nasm qemu-user g++-aarch64-linux-gnu
pytest tests/kernels/standalone/emulated.py
"""

import os
import re
import subprocess

import pytest

from ace_kernels.cpu.compiler import find_compiler
from ace_kernels.cpu.isa import ISAS
from tests.kernels.standalone import MAIN, assert_agree, build, run

pytestmark = pytest.mark.timeout(1800)

NAMED = {isa.name: isa for isa in ISAS}
DISK_BYTES = 20 * 16 * 63 * 512
BOCHS = """
megs: 512
cpu: model=tigerlake, reset_on_triple_fault=0
ata0-master: type=disk, path=disk, mode=flat, cylinders=20, heads=16, spt=63
boot: disk
romimage: file=/usr/share/bochs/BIOS-bochs-latest, options=fastboot
vgaromimage: file=/usr/share/bochs/VGABIOS-lgpl-latest
display_library: term
port_e9_hack: enabled=1
sound: driver=dummy
panic: action=fatal
log: log
"""


@pytest.fixture(scope="module", params=[True, False], ids=["fixed", "float32"])
def assert_right(request, tmp_path_factory):
    """Against this CPU's own ISA, which test_operations.py holds to the reference."""
    folder, fixed_point = tmp_path_factory.mktemp("isas"), request.param
    expected = run(build(folder, find_compiler().isas()[0], "-O0", fixed_point=fixed_point), "1")

    def check(name, emulate, compiler=None):
        program = build(folder, NAMED[name], "-static", fixed_point=fixed_point, compiler=compiler)
        # With Winograd's product on one side only, fixed point differs by about 5e-3.
        assert_agree(emulate(program), expected, 1e-2 if fixed_point else 1e-4)

    return check


def in_bochs(program):
    """Only a whole-machine emulator has AVX-512, so boot.asm stands in for Linux."""
    folder = program.parent
    run("nasm", MAIN.with_name("boot.asm"), "-o", folder / "boot")
    run("objcopy", "-O", "binary", program, folder / "flat")
    # The flat image starts at the first section. The headers before it are loaded too.
    elf, flat = program.read_bytes(), (folder / "flat").read_bytes()
    image = (folder / "boot").read_bytes() + elf[: elf.index(flat[:64])] + flat
    (folder / "disk").write_bytes(image.ljust(DISK_BYTES, b"\0"))
    (folder / "machine").write_text(BOCHS)
    (folder / "commands").write_text("continue\nquit\n")
    console = subprocess.run(
        ["bochs-bin", "-q", "-unlock", "-f", "machine", "-rc", "commands"],
        cwd=folder,
        env=os.environ | {"TERM": "vt100"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    ).stdout.decode(errors="replace")
    assert "\n#0\n" in console, console[-500:]
    return bytes.fromhex("".join(re.findall(r"^@(\w+)$", console, re.MULTILINE)))


@pytest.mark.parametrize("name", ["avx512-zen", "avx512-vnni", "avx512"])
def test_avx512(assert_right, name):
    assert_right(name, in_bochs)


def test_neon(assert_right):
    compiler = ["aarch64-linux-gnu-g++"]
    assert_right("neon", lambda program: run("qemu-aarch64", program, "3"), compiler)
