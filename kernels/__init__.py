"""A model's operations, each behind one signature: plain torch, native CPU code, and Triton."""

from kernels.batch import PAGE_TOKENS, Batch, Chunk
from kernels.interface import AttentionShape, Backend, KVPool, Norm, Operations, Step
from kernels.selection import DType, element_bytes, kv_bytes_per_token, select_backend

__all__ = [
    "PAGE_TOKENS",
    "AttentionShape",
    "Backend",
    "Batch",
    "Chunk",
    "DType",
    "KVPool",
    "Norm",
    "Operations",
    "Step",
    "element_bytes",
    "kv_bytes_per_token",
    "select_backend",
]
