"""Load a model from a folder of safetensors, and run it over a paged KV pool."""

from kernels import PAGE_TOKENS, Chunk, DType, KVPool
from workers.engine.models.config import ModelConfig, read_config
from workers.engine.models.errors import ModelError
from workers.engine.models.model import Model, load_model

__all__ = [
    "PAGE_TOKENS",
    "Chunk",
    "DType",
    "KVPool",
    "Model",
    "ModelConfig",
    "ModelError",
    "load_model",
    "read_config",
]
