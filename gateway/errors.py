"""Why a request was not served, before any client API has put it in its own shape."""


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        retry_after: int | None = None,
        engine_body: bytes | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.retry_after = retry_after  # seconds
        self.engine_body = engine_body  # the engine's own reply, if it has OpenAI's error shape


class BadRequest(ApiError):
    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(400, "invalid_request", message, param=param)


class ContextLengthExceeded(ApiError):
    """The prompt, or the prompt and the reply asked for, is longer than the model's window."""

    def __init__(self, prompt_tokens: int, window: int, engine_message: str) -> None:
        message = (
            f"This model's maximum context length is {window} tokens. However, your messages "
            f"resulted in {prompt_tokens} tokens. Shorten them."
        )
        if f"However, your messages resulted in {prompt_tokens} " not in engine_message:
            message += f" The engine said: {engine_message}"
        super().__init__(400, "context_length_exceeded", message, param="messages")
        self.prompt_tokens = prompt_tokens  # an estimate where the engine gave no count
        self.window = window


class MaxTokensTooLarge(ContextLengthExceeded):
    """The prompt fits the window, but not beside the reply that was asked for."""


class ClientGone(Exception):
    """The client hung up."""
