"""Reads NVIDIA GPUs and their MIG slices through NVML, the driver's management library."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import pynvml

from bus.presence import Driver

T = TypeVar("T")

# Each means that the machine has no NVIDIA driver, or no card for it to drive.
_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_WAYS_OUT = {
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "The driver was updated while loaded: reboot.",
    pynvml.NVML_ERROR_NO_PERMISSION: "Let this user read and write /dev/nvidia*.",
}


class DriverError(Exception):
    """An NVIDIA driver is installed, and does not work. The message says what to do."""


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """A whole card, or one MIG slice of a card."""

    handle: Any
    card_index: int  # as nvidia-smi numbers the cards
    card_uuid: str
    uuid: str
    product: str
    capability: tuple[int, int] | None

    @property
    def is_slice(self) -> bool:
        return self.uuid != self.card_uuid

    def memory(self) -> tuple[int, int] | None:
        """Total and free bytes. None on a card that has no memory of its own, such as GB10."""
        memory = _if_supported(pynvml.nvmlDeviceGetMemoryInfo, self.handle)
        return (memory.total, memory.free) if memory and memory.total else None

    def load(self) -> float | None:
        """The part of the last second in which a kernel ran. NVML has none for a MIG slice."""
        if self.is_slice:
            return None
        rates = _if_supported(pynvml.nvmlDeviceGetUtilizationRates, self.handle)
        return rates.gpu / 100 if rates else None


@dataclass(frozen=True)
class Inventory:
    driver: Driver | None = None
    gpus: tuple[Gpu, ...] = ()
    # Whether CUDA, in PCI order, numbers the cards as NVML does. CUDA skips some that NVML counts.
    same_numbering: bool = True


def read_inventory() -> Inventory:
    """Leaves NVML open, since the handles are read for as long as the process lives."""
    try:
        pynvml.nvmlInit()
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        driver = Driver(pynvml.nvmlSystemGetDriverVersion(), (cuda // 1000, cuda % 1000 // 10))
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        if error.value in _NO_DRIVER:
            return Inventory()
        way_out = _WAYS_OUT.get(error.value, "See what nvidia-smi says.")
        raise DriverError(f"The NVIDIA driver does not answer ({error}). {way_out}") from None
    gpus: list[Gpu] = []
    for index in range(count):
        with suppress(pynvml.NVMLError):  # a card that is lost, or that a cgroup denies us
            gpus += _gpus_of_card(index)
    return Inventory(driver, tuple(gpus), sum(not gpu.is_slice for gpu in gpus) == count)


def _gpus_of_card(index: int) -> Iterator[Gpu]:
    """A card in MIG mode runs programs only on its slices."""
    card = pynvml.nvmlDeviceGetHandleByIndex(index)
    modes = _if_supported(pynvml.nvmlDeviceGetMigMode, card)
    is_sliced = modes and modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    for handle in _slices(card) if is_sliced else [card]:
        yield Gpu(
            handle=handle,
            card_index=index,
            card_uuid=pynvml.nvmlDeviceGetUUID(card),
            uuid=pynvml.nvmlDeviceGetUUID(handle),
            product=pynvml.nvmlDeviceGetName(handle),
            capability=_if_supported(pynvml.nvmlDeviceGetCudaComputeCapability, card),
        )


def _slices(card: Any) -> Iterator[Any]:
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with suppress(pynvml.NVMLError_NotFound):  # no slice was made at this index
            yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)


def _if_supported(query: Callable[[Any], T], handle: Any) -> T | None:
    with suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
        return query(handle)
    return None
