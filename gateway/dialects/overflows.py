"""Each engine's words for a full window, and the numbers in them."""

import re

from gateway.errors import Crowded, Overflow

_OVERFLOW = re.compile(
    r"context_length_exceeded|maximum (context|model) length|context (length|size|window)"
    r"|prompt is too long|should not exceed max_(num_tokens|seq_len|input_len)|`inputs` (must|tok)",
    re.IGNORECASE,
)
_WINDOW = re.compile(
    r'(?:"n_ctx":|length (?:is|of)|context (?:length|size) \(|max_(?:num_tokens|seq_len|input_len)'
    r" \(|must be <=|less than|tokens >)\s*(\d{1,12})"
)
_PROMPT = re.compile(
    r"(?:\"n_prompt_tokens\":|resulted in|[Ii]nput \(|\(length|(?:[Ii]nput|prompt) length \("
    r"|Given:|too long:)\s*(\d{1,12})"
    r"|(\d{1,12}) (?:input tokens|tokens from the input|in the messages|in your prompt)"
)
# vLLM and SGLang refuse a limit above the whole window before they look at the prompt.
_LIMIT_TOO_LARGE = re.compile(
    r"tokens=\d+ cannot be greater than max_model_len=(\d{1,12})"
    r"|tokens is too large: \d+\.\s*This model supports at most (\d{1,12})"
)


def overflow_in(
    text: str, message: str, estimated_tokens: int, window: int | None
) -> Overflow | None:
    """`text` is a refusal's body. The two numbers stand in for those that it does not give."""
    if stated := _LIMIT_TOO_LARGE.search(text):
        window = int(stated[1] or stated[2])
        return Crowded(window + 1, window, message)
    if not _OVERFLOW.search(text):
        return None
    if stated := _WINDOW.search(text):
        window = int(stated[1])
    if not window:
        return None
    counted = _PROMPT.search(text)
    tokens = int(counted[1] or counted[2]) if counted else None
    if tokens and tokens < window:
        return Crowded(window + 1, window, message)
    return Overflow(max(tokens or estimated_tokens, window + 1), window, message)
