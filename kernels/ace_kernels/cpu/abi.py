"""The structures and entry points of the native library, as native/abi.h declares them."""

import ctypes
from ctypes import POINTER, c_bool, c_float, c_int32, c_size_t, c_void_p
from enum import IntEnum
from pathlib import Path

from ace_kernels.shapes import FULL, WINDOW

NONE = -1
NO_WINDOW = 2**31 - 1
FORMATS = ("none", "int8", "mxfp4", "fp8")
KV_POOLS = (FULL, WINDOW)


class Opcode(IntEnum):
    EMBED = 0
    ANGLES = 1
    LINEAR = 2
    ADD_NORMED = 3
    ROTATE_AND_STORE = 4
    ATTEND = 5
    SCAN = 6
    KEEP_SAMPLED = 7
    DELTA_RULE = 8
    ADD_EXPERTS = 9
    SIGMOID_GATE = 10


class Gate(IntEnum):
    SILU = 0
    GELU = 1


def _all(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(ctypes.Structure):
    _fields_ = (
        ("streams", c_void_p),
        ("stream_bytes", c_size_t),
        *_all(c_void_p, "scales biases"),
        *_all(c_int32, "format inputs outputs gated"),
    )


class Norm(ctypes.Structure):
    _fields_ = (("weight", c_void_p), ("epsilon", c_float))


class Embedding(ctypes.Structure):
    _fields_ = (("matrix", POINTER(Matrix)), ("scale", c_float))


class Rotary(ctypes.Structure):
    _fields_ = (("frequencies", c_void_p),)


class Projection(ctypes.Structure):
    _fields_ = (("matrix", POINTER(Matrix)), ("norm", Norm), ("gate", c_int32))


class AttentionLayer(ctypes.Structure):
    _fields_ = (
        *_all(c_int32, "pool layer"),
        ("scale", c_float),
        *_all(Norm, "query_norm key_norm"),
    )


class RecurrentLayer(ctypes.Structure):
    _fields_ = (
        ("layer", c_int32),
        *_all(c_void_p, "taps conv_bias dt_bias decay skip"),
        ("norm", Norm),
    )


class ExpertsLayer(ctypes.Structure):
    _fields_ = (
        ("norm", Norm),
        *_all(POINTER(Matrix), "router gate_up down"),
        *_all(c_int32, "chosen renormalized"),
    )


class SigmoidGate(ctypes.Structure):
    _fields_ = (("width", c_int32),)


class Instruction(ctypes.Structure):
    _fields_ = (
        *_all(c_int32, "opcode sampled_only input second_input output width"),
        ("parameters", c_void_p),
    )


class Batch(ctypes.Structure):
    _fields_ = (*_all(c_void_p, "positions sequences"), ("rows", c_int32))


class KVPool(ctypes.Structure):
    _fields_ = (
        ("storage", c_void_p),
        *_all(c_int32, "layers heads kv_heads head_dim window table_width"),
        ("page_tables", c_void_p),
    )


class StatePool(ctypes.Structure):
    _fields_ = (
        ("storage", c_void_p),
        *_all(c_int32, "layers heads head_dim groups state_dim taps"),
        ("slots", c_void_p),
    )


class StepArgs(ctypes.Structure):
    _fields_ = (
        ("tokens", c_void_p),
        ("batch", Batch),
        ("sampled_rows", c_void_p),
        ("sampled_count", c_int32),
        ("result", c_void_p),
        ("kv_pools", KVPool * len(KV_POOLS)),
        ("state_pool", StatePool),
    )


def load_library(path: Path) -> ctypes.CDLL:
    """Load the library, and declare its entry points. ctypes releases the GIL during calls."""
    library = ctypes.CDLL(str(path))
    context = array = c_void_p
    rows = (array, c_size_t, array, array, c_int32, c_int32)
    slots = (POINTER(KVPool), array, c_size_t, array)
    for function, result, arguments in (
        (library.create_context, context, (c_int32,)),
        (library.destroy_context, None, (context,)),
        (library.pack_rows, None, (context, POINTER(Matrix), *rows)),
        (library.run_step, c_bool, (context, POINTER(Instruction), c_int32, POINTER(StepArgs))),
        (library.read_slots, None, slots),
        (library.write_slots, None, slots),
    ):
        function.restype, function.argtypes = result, arguments
    return library
