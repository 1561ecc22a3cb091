"""The error for a model that cannot be loaded."""


class ModelError(Exception):
    """Its message is one sentence, fit to show to the operator."""
