"""DeepSeek V4's architecture, in float32 and plain torch. It serves only small models."""

from workers.engine.models.families.deepseek.family import DeepSeekV4

__all__ = ["DeepSeekV4"]
