"""The errors for a model that cannot be loaded."""


class ModelError(Exception):
    """A model cannot be loaded. The message is one sentence, for the operator."""


def unsupported(what: str, instead: str) -> ModelError:
    return ModelError(
        f"{what} is not supported; use {instead}, or deploy this model with the vllm runtime."
    )
