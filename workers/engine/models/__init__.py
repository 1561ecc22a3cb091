"""Load a model from a folder of safetensors, and run it over pools of KV and recurrent state."""

from ace_kernels import PAGE_TOKENS, Chunk, DType, KVPool, Pools
from workers.engine.models.config import ModelConfig
from workers.engine.models.errors import ModelError
from workers.engine.models.families import read_config
from workers.engine.models.loading import load_model, read_checkpoint_config
from workers.engine.models.model import Model

__all__ = [
    "PAGE_TOKENS",
    "Chunk",
    "DType",
    "KVPool",
    "Model",
    "ModelConfig",
    "ModelError",
    "Pools",
    "load_model",
    "read_checkpoint_config",
    "read_config",
]
