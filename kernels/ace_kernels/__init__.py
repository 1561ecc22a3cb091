"""A model's operations, each behind one signature: plain torch, native CPU code, and Triton."""

from ace_kernels.batch import PAGE_TOKENS, Batch, Chunk
from ace_kernels.interface import Attention, Backend, CompiledModel, Mamba, Norm, Operations
from ace_kernels.pools import KVPool, Pool, Pools, StatePool
from ace_kernels.selection import DType, matrix_bytes, select_backend, slot_bytes
from ace_kernels.shapes import FULL, STATE, WINDOW, AttentionShape, Shapes, StateShape

__all__ = [
    "FULL",
    "PAGE_TOKENS",
    "STATE",
    "WINDOW",
    "Attention",
    "AttentionShape",
    "Backend",
    "Batch",
    "Chunk",
    "CompiledModel",
    "DType",
    "KVPool",
    "Mamba",
    "Norm",
    "Operations",
    "Pool",
    "Pools",
    "Shapes",
    "StatePool",
    "StateShape",
    "matrix_bytes",
    "select_backend",
    "slot_bytes",
]
