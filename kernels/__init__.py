"""A model's operations, each behind one signature: plain torch, native CPU code, and Triton."""

from kernels.batch import PAGE_TOKENS, Batch, Chunk
from kernels.interface import Attention, Backend, Mamba, Norm, Operations, Step
from kernels.pools import KVPool, Pool, Pools, StatePool
from kernels.selection import DType, matrix_bytes, select_backend, slot_bytes
from kernels.shapes import FULL, STATE, WINDOW, AttentionShape, Shapes, StateShape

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
    "Step",
    "matrix_bytes",
    "select_backend",
    "slot_bytes",
]
