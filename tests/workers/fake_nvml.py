"""Machines with GPUs, shown to the real nvidia-ml-py by a stand-in for the driver's library."""

import ctypes
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pynvml
import pytest

GB = 10**9


@dataclass(frozen=True)
class Card:
    name: str = "NVIDIA H100 80GB HBM3"
    total: int | None = 80 * GB  # None: its memory is the machine's
    used: int = 0
    load: int = 0
    capability: tuple[int, int] = (9, 0)
    slices: tuple[int, ...] = ()  # the memory of each MIG slice


def build(folder):
    library = folder / "libnvidia-ml.so.1"
    source = Path(__file__).with_suffix(".cpp")
    subprocess.run(["c++", "-shared", "-fPIC", "-w", "-o", library, source], check=True)
    return library


class FakeDriver:
    def __init__(self, folder):
        self.folder = folder

    def install(self, *cards, driver="580.65.06", cuda=13000):
        self.write("driver", driver, cuda)
        self.write("count", len(cards))
        for index, card in enumerate(cards):
            handle = 100 * (index + 1)
            self.write(f"{handle}.uuid", f"GPU-{index}f00d")
            self.write(f"{handle}.name", card.name)
            self.write(f"{handle}.capability", *card.capability)
            self.write(f"{handle}.load", card.load, 0)
            if card.total:
                self.use(index, card.used, card.total)
            if card.slices:
                self.write(f"{handle}.mig", 1, 1)
            for number, total in enumerate(card.slices, start=handle + 1):
                self.write(f"{number}.uuid", f"MIG-{number}")
                self.write(f"{number}.name", f"{card.name} MIG 1g.{total // GB}gb")
                self.write(f"{number}.memory", total, total, 0)

    def use(self, index, used, total=80 * GB):
        self.write(f"{100 * (index + 1)}.memory", total, total - used, used)

    def write(self, name, *values):
        draft = self.folder / "draft"
        draft.write_text(" ".join(map(str, values)))
        draft.rename(self.folder / name)


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def nvml(nvml_library, tmp_path_factory, monkeypatch):
    """The driver that this process and its children see."""
    folder = tmp_path_factory.mktemp("driver")
    monkeypatch.setenv("FAKE_NVML", str(folder))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_library.parent), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(nvml_library)))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return FakeDriver(folder)
