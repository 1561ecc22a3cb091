"""Pick the fastest back end that works for a device and a dtype, and estimate its memory."""

import logging
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal, get_args

import torch

from ace_kernels.batch import PAGE_TOKENS
from ace_kernels.checking import TOLERANCES, SelfCheck, problem_with
from ace_kernels.cpu.backend import NativeBackend
from ace_kernels.cpu.compiler import BuildError, cache_folder, find_compiler
from ace_kernels.cpu.pools import page_bytes
from ace_kernels.cpu.prepacked import torch_backend
from ace_kernels.cpu.weights import packed_bytes
from ace_kernels.interface import Backend
from ace_kernels.quantization import KVDType, Quantization, quantized_bytes
from ace_kernels.reference import ReferenceBackend
from ace_kernels.shapes import AttentionShape, LatentShape, Shape, StateShape

DType = Literal["auto", "float32", "bfloat16", "float16"]

_NO_ATTENTION = AttentionShape(0, 1, 1, 2)
_Choice = tuple[Backend[Any, Any] | None, list[str]]  # With what was passed over, and why.

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Needs:
    """What a model asks of a back end, besides a dtype."""

    matrices: Quantization = "none"
    kv_dtype: KVDType = "auto"
    attention: AttentionShape = _NO_ATTENTION  # Of its full layers. A GPU is tuned for it.
    operations: frozenset[str] = frozenset()  # Those that a back end may lack.


def select_backend(
    dtype: DType,
    threads: int,
    device: str | None = None,
    self_check: SelfCheck | None = None,
    needs: Needs | None = None,
) -> Backend[Any, Any]:
    """The fastest back end that builds and passes `self_check`. Its description lists any failures.

    It also sets torch's thread count, which is shared by the whole process.
    """
    if dtype not in get_args(DType):
        raise ValueError(f"The dtype must be one of {', '.join(get_args(DType))}, not {dtype!r}.")
    if threads < 1:
        raise ValueError(f"A model needs at least one thread, not {threads}.")
    # Torch's idle threads spin, and would take the cores from ours.
    torch.set_num_threads(1)
    needs = needs or Needs()
    if _kind(device) == "cpu":
        backend, problems = _native(dtype != "float32", threads, needs, self_check)
        if backend is None:
            torch.set_num_threads(threads)
            # Torch's 16-bit multiplies are slower than float32 on most CPUs.
            numbers = getattr(torch, "float32" if dtype == "auto" else dtype)
            backend = torch_backend(numbers, needs.kv_dtype)
    else:
        device = device or "cuda"
        name = _gpu_dtype(dtype, device)
        backend, problems = _triton(name, device, needs, self_check)
        backend = backend or ReferenceBackend(getattr(torch, name), device, needs.kv_dtype)
    if problems:
        backend.description += f" (a slower fallback: {'; '.join(dict.fromkeys(problems))})"
        log.warning("The model runs on %s", backend.description)
    return backend


def auto_is_float16(device: str | None) -> bool:
    """Whether this is a GPU too old for bfloat16."""
    is_gpu = _kind(device) == "cuda" and torch.cuda.is_available()
    return is_gpu and torch.cuda.get_device_capability(device) < (8, 0)


def matrix_bytes(
    rows: int,
    inputs: int,
    dtype: DType,
    quantization: Quantization,
    device: str | None = None,
    kv_dtype: KVDType = "auto",
) -> int:
    size = _element_bytes(dtype, device, kv_dtype)
    if _kind(device) != "cpu" and quantization != "none":
        return quantized_bytes(rows, inputs, quantization)
    if _is_native(device, kv_dtype):
        return packed_bytes(rows, inputs, size, quantization)
    return rows * inputs * size  # Plain torch holds even a quantized matrix at full size.


def slot_bytes(
    shape: Shape, dtype: DType, device: str | None = None, kv_dtype: KVDType = "auto"
) -> int:
    """The size of one token's KV, or of one state checkpoint."""
    if isinstance(shape, StateShape):
        return shape.layers * shape.layer_floats * torch.float32.itemsize
    if isinstance(shape, LatentShape):
        return shape.floats * torch.float32.itemsize
    size = 1 if kv_dtype == "fp8" else _element_bytes(dtype, device, kv_dtype)
    native = _is_native(device, kv_dtype)
    head = page_bytes(shape.head_dim, size) // PAGE_TOKENS if native else 2 * shape.head_dim * size
    return shape.layers * shape.kv_heads * head


def _native(fixed_point: bool, threads: int, needs: Needs, self_check: SelfCheck | None) -> _Choice:
    if lacking := sorted(needs.operations & NativeBackend.lacks):
        return None, [f"the native CPU kernels lack {', '.join(lacking)}"]
    if needs.kv_dtype == "fp8":
        return None, ["the native CPU kernels have no fp8 KV; set kv_dtype to auto"]
    try:
        compiler = find_compiler()
    except BuildError as error:
        return None, [str(error)]
    tolerance, problems = TOLERANCES["fixed point" if fixed_point else "float32"], []
    for isa in compiler.isas():
        make = cache(
            partial(NativeBackend, compiler, isa, fixed_point=fixed_point, threads=threads)
        )
        try:
            make()
        except BuildError as error:
            problems.append(str(error))
            continue
        problem = problem_with(make, self_check, tolerance)
        if not problem:
            return make(), problems
        problems.append(f"the {isa.name} kernels {problem}")
    return None, problems


def _triton(dtype: str, device: str, needs: Needs, self_check: SelfCheck | None) -> _Choice:
    try:
        from ace_kernels.gpu import features, trial
        from ace_kernels.gpu.attention_case import Setting
        from ace_kernels.gpu.backend import TritonBackend
    except ImportError as error:
        return None, [f"Triton cannot be imported ({error})"]
    if lacking := sorted(needs.operations & TritonBackend.lacks):
        return None, [f"the Triton kernels lack {', '.join(lacking)}"]
    setting = Setting(device, getattr(torch, dtype), needs.kv_dtype, needs.attention)
    winner = trial.fastest_prefill(setting, cache_folder()) if needs.attention.layers else None
    return features.tuned_backend(setting, needs.matrices, winner, self_check)


def _gpu_dtype(dtype: DType, device: str) -> str:
    if _kind(device) != "cuda" or not torch.cuda.is_available():
        raise ValueError(f"Torch has no CUDA device {device!r} here; use cpu.")
    if dtype != "auto":
        return dtype
    return "float16" if auto_is_float16(device) else "bfloat16"


def _element_bytes(dtype: DType, device: str | None, kv_dtype: KVDType) -> int:
    if dtype == "auto" and _kind(device) == "cpu" and not _is_native(device, kv_dtype):
        return 4
    return 4 if dtype == "float32" else 2


def _kind(device: str | None) -> str:
    return torch.device(device).type if device else "cuda" if torch.cuda.is_available() else "cpu"


def _is_native(device: str | None, kv_dtype: KVDType) -> bool:
    if _kind(device) != "cpu" or kv_dtype == "fp8":
        return False
    try:
        find_compiler()
    except BuildError:
        return False
    return True
