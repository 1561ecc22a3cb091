"""The engine's errors: one for its operator at start-up, and one for a request."""

from typing import Self


class StartupError(Exception):
    """The engine cannot start. The message is one sentence: the cause and the way out."""


class RequestError(Exception):
    """One request cannot be served. The fields are those of OpenAI's error object."""

    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @classmethod
    def unsupported(cls, what: str, param: str) -> Self:
        message = f"The ACE engine does not support {what}; leave it out."
        return cls(message, param=param, code="unsupported_parameter")

    @classmethod
    def too_long(cls, limit: int, tokens: int, param: str, *, estimated: bool = False) -> Self:
        """Agents look for OpenAI's own wording to know when to shorten their history."""
        return cls(
            f"This model's maximum context length is {limit} tokens. However, your {param} "
            f"resulted in {tokens} tokens{' (estimated)' if estimated else ''}. "
            f"Please reduce the length of the {param}.",
            param=param,
            code="context_length_exceeded",
        )
