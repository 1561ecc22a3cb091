"""The real model that benchmarks and tests use, downloaded as an engine would download it."""

from pathlib import Path

from workers.engine.startup.source import ModelSource

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fetch_model(name: str) -> Path:
    source = ModelSource(name, lambda _line, _share: None)
    folder = source.fetch_description()
    source.fetch_weights()
    return folder
