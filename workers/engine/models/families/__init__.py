"""Finds the model family that serves a config's `architectures` name."""

from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from workers.engine.models.config import ModelConfig
from workers.engine.models.errors import unsupported
from workers.engine.models.families.llama import Llama
from workers.engine.models.fp8 import read_scaling
from workers.engine.models.settings import Settings
from workers.models.ace_support import ARCHITECTURES

FAMILIES: dict[str, type[Llama[Any]]] = {
    name: resolve_name(f"{__name__}.{family}") for name, family in ARCHITECTURES.items()
}


def read_config(folder: Path | str) -> ModelConfig:
    return describe(Settings.read(folder))


def describe(settings: Settings) -> ModelConfig:
    architecture = _architecture(settings)
    fp8 = read_scaling(settings)
    family = FAMILIES[architecture]
    # A model that also reads images keeps its language model's settings apart.
    text = settings.section("text_config") if "text_config" in settings else settings
    if settings.flag("tie_word_embeddings"):
        text = Settings(text.values | {"tie_word_embeddings": True})
    return replace(family.describe(architecture, text.over(family.defaults)), fp8=fp8)


def _architecture(settings: Settings) -> str:
    by_type = {family.model_type: name for name, family in reversed(FAMILIES.items())}
    model_type = settings.text("model_type", "unnamed")
    name = next(iter(settings.names("architectures")), by_type.get(model_type, model_type))
    if name not in FAMILIES:
        raise unsupported(f"The architecture {name!r:.80}", f"one of: {', '.join(FAMILIES)}")
    return name
