"""The structures and entry points of the native library, as native/abi.h declares them."""

import ctypes
from ctypes import POINTER, c_bool, c_float, c_int32, c_void_p
from enum import IntEnum
from pathlib import Path

NONE = -1


class Opcode(IntEnum):
    EMBED = 0
    ANGLES = 1
    LINEAR = 2
    ROTATE_AND_STORE = 3
    ATTEND = 4
    KEEP_SAMPLED = 5


class Matrix(ctypes.Structure):
    _fields_ = (
        ("strips", c_void_p),
        ("scales", c_void_p),
        ("biases", c_void_p),
        ("inputs", c_int32),
        ("outputs", c_int32),
        ("gated", c_int32),
    )


class Batch(ctypes.Structure):
    _fields_ = (
        ("tokens", c_void_p),
        ("positions", c_void_p),
        ("sequences", c_void_p),
        ("page_tables", c_void_p),
        ("table_width", c_int32),
        ("rows", c_int32),
    )


class Pool(ctypes.Structure):
    _fields_ = (
        ("storage", c_void_p),
        ("layers", c_int32),
        ("heads", c_int32),
        ("kv_heads", c_int32),
        ("head_dim", c_int32),
    )


class Instruction(ctypes.Structure):
    _fields_ = (
        ("opcode", c_int32),
        ("sampled_only", c_int32),
        ("input", c_int32),
        ("second_input", c_int32),
        ("output", c_int32),
        ("width", c_int32),
        ("layer", c_int32),
        ("epsilon", c_float),
        ("vector", c_void_p),
        ("matrix", POINTER(Matrix)),
    )


def load_library(path: Path) -> ctypes.CDLL:
    """Calls into it release the GIL."""
    library = ctypes.CDLL(str(path))
    machine = array = c_void_p
    library.create_machine.argtypes = [c_int32]
    library.create_machine.restype = machine
    library.destroy_machine.argtypes = [machine]
    library.destroy_machine.restype = None
    library.pack_rows.argtypes = [machine, POINTER(Matrix), array, array, c_int32, c_int32]
    library.pack_rows.restype = None
    library.run_step.argtypes = [
        *(machine, POINTER(Instruction), c_int32),
        *(POINTER(Batch), POINTER(Batch), array, POINTER(Pool), array),
    ]
    library.run_step.restype = c_bool
    return library
