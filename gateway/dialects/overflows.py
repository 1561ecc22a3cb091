"""Each engine's words for a full window, and the numbers in them."""

import re

from gateway.errors import ContextLengthExceeded, MaxTokensTooLarge

_NUMBER = r"\s*(\d{1,12})"

# A refusal is an overflow if it has one of these.
_SAYS_OVERFLOW = (
    r"context_length_exceeded",
    r"maximum (context|model) length",
    r"context (length|size|window)",
    r"prompt is too long",
    r"should not exceed max_(num_tokens|seq_len|input_len)",
    r"`inputs` (must|tok)",
)
# The words beside its two numbers: the model's window, and the prompt's length.
_BEFORE_WINDOW = (
    r'"n_ctx":',
    r"length (?:is|of)",
    r"context (?:length|size) \(",
    r"max_(?:num_tokens|seq_len|input_len) \(",
    r"must be <=",
    r"less than",
    r"tokens >",
)
_BEFORE_PROMPT = (
    r'"n_prompt_tokens":',
    r"resulted in",
    r"[Ii]nput \(",
    r"\(length",
    r"(?:[Ii]nput|prompt) length \(",
    r"Given:",
    r"too long:",
)
_AFTER_PROMPT = ("input tokens", "tokens from the input", "in the messages", "in your prompt")

_OVERFLOW = re.compile("|".join(_SAYS_OVERFLOW), re.IGNORECASE)
_WINDOW = re.compile(f"(?:{'|'.join(_BEFORE_WINDOW)}){_NUMBER}")
_PROMPT = re.compile(
    rf"(?:{'|'.join(_BEFORE_PROMPT)}){_NUMBER}|(\d{{1,12}}) (?:{'|'.join(_AFTER_PROMPT)})"
)
# vLLM and SGLang refuse a limit above the whole window before they look at the prompt.
_LIMIT_TOO_LARGE = re.compile(
    r"tokens=\d+ cannot be greater than max_model_len=(\d{1,12})"
    r"|tokens is too large: \d+\.\s*This model supports at most (\d{1,12})"
)


def overflow_in(
    text: str, message: str, estimated_tokens: int, window: int | None
) -> ContextLengthExceeded | None:
    """`text` is a refusal's body. The two numbers stand in for those that it does not give."""
    if stated := _LIMIT_TOO_LARGE.search(text):
        window = int(stated[1] or stated[2])
        return MaxTokensTooLarge(window + 1, window, message)
    if not _OVERFLOW.search(text):
        return None
    if stated := _WINDOW.search(text):
        window = int(stated[1])
    if not window:
        return None
    counted = _PROMPT.search(text)
    tokens = int(counted[1] or counted[2]) if counted else None
    if tokens and tokens < window:
        return MaxTokensTooLarge(window + 1, window, message)
    return ContextLengthExceeded(max(tokens or estimated_tokens, window + 1), window, message)
