"""Why a request was not served, before any client API has put it in its own shape."""

# The messages of other codes may quote a prompt, or an engine that does.
_IN_OUR_WORDS = (
    "budget_exceeded",
    "budget_unconfirmed",
    "engine_failed",
    "engine_refused_key",
    "model_not_found",
    "no_endpoint",
    "rate_limit_exceeded",
    "request_too_large",
    "wake_failed",
)


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        retry_after: int | None = None,
        should_retry: bool = True,
        engine_body: bytes | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self.retry_after = retry_after  # seconds
        self.should_retry = should_retry  # False: SDKs are told not to, whatever the status
        self.engine_body = engine_body  # the engine's own reply, if it has OpenAI's error shape

    @property
    def safe_detail(self) -> str | None:
        """As much of the cause as may be logged and stored."""
        if self.code == "invalid_request" and self.param:
            return f"The field at fault is `{self.param}`."
        return self.message if self.code in _IN_OUR_WORDS else None


class BadRequest(ApiError):
    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(400, "invalid_request", message, param=param)


class Unsupported(BadRequest):
    """This endpoint cannot honour the request, and was not sent it. Another endpoint may."""


class ContextLengthExceeded(ApiError):
    """The prompt, or the prompt and the reply asked for, is longer than the model's window."""

    def __init__(
        self, engine_message: str, prompt_tokens: int | None = None, window: int | None = None
    ) -> None:
        """The numbers are the engine's own. Agents know an overflow by OpenAI's wordings."""
        message = "Your input exceeds the context window of this model."
        if window:
            message = f"This model's maximum context length is {window} tokens."
        if window and prompt_tokens:
            message += f" However, your messages resulted in {prompt_tokens} tokens."
        if engine_message.startswith(message):
            message = engine_message
        elif engine_message:
            message += f" The engine said: {engine_message}"
        super().__init__(400, "context_length_exceeded", message, param="messages")
        self.prompt_tokens = prompt_tokens
        self.window = window


class MaxTokensTooLarge(ContextLengthExceeded):
    """The prompt may fit the window, but not beside the reply that was asked for."""


class ClientGone(Exception):
    """The client hung up."""
