"""The errors for a model that cannot be loaded."""


class ModelError(Exception):
    """Its message is one sentence, fit to show to the operator."""


def unsupported(what: str, instead: str) -> ModelError:
    return ModelError(
        f"{what} is not supported; use {instead}, or deploy this model with the vllm runtime."
    )
