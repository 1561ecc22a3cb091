"""Each engine's own errors for a full window, and the numbers in them.

A pattern must match from a message's start, since the rest of a message may quote the prompt.
"""

import re
from collections.abc import Mapping
from itertools import chain

from gateway.dialects.clouds import CLOUDS
from gateway.dialects.dialect import Dialect
from gateway.errors import ApiError, ContextLengthExceeded, MaxTokensTooLarge

_WINDOW = r"(?P<window>\d{1,12})"
_PROMPT = r"(?P<prompt>\d{1,12})"
_REPLY = r"(?P<reply>[1-9]\d{0,11})"  # a limit on the reply that was counted against the window
_MAXIMUM = f"This model's maximum context length is {_WINDOW} tokens"

# Many engines copy OpenAI's wording, so these are tried after an engine's own.
_OPENAI = (
    rf"{_MAXIMUM}.*?[ (]{_PROMPT} (in the messages|in your prompt)",
    rf"{_MAXIMUM}.*? resulted in {_PROMPT} tokens(?! \(estimated)",
    rf"{_MAXIMUM}.*? (has|contains) {_PROMPT} input tokens",
    rf"{_MAXIMUM}.*? requested {_REPLY} output tokens",
    _MAXIMUM,
)
_PATTERNS = {
    "vllm": (
        rf"The \w+ prompt \(length {_PROMPT}\).*? maximum model length of {_WINDOW}",
        rf"Input length \({_PROMPT}\) exceeds model's maximum context length \({_WINDOW}",
        rf"max_\w*tokens={_REPLY} ?cannot be greater than max_model_len=(\w+=)?{_WINDOW}",
        rf"'max_tokens' or 'max_completion_tokens' is too large: {_REPLY}\. {_MAXIMUM}",
    ),
    "sglang": (
        rf"(Multimodal prompt is too long [\w ]+\. )?Input length \({_PROMPT} tokens\) exceeds "
        rf"the maximum allowed length \({_WINDOW}",
        rf"The input \({_PROMPT} tokens\) is longer than the model's context length \({_WINDOW}",
        rf"Requested token count exceeds \D*{_WINDOW} tokens.*? {_PROMPT} tokens from the input",
        rf"max_completion_tokens is too large: {_REPLY}\. ?This model supports at most {_WINDOW}",
    ),
    "trtllm": (
        rf"The sum of prompt length \({_PROMPT}.*? should not exceed max_\w+ \({_WINDOW}",
        rf"Prompt length \({_PROMPT}\) exceeds maximum input length \({_WINDOW}",
    ),
    "llamacpp": (
        rf"input \({_PROMPT} tokens\) is too large to process\..*? batch size: {_WINDOW}",
        r"input (\(\d+ tokens\) )?is too large to process",
    ),
    "ollama": (
        r"the prompt is longer than the context length",
        r"the input length exceeds the context length",
    ),
    "lmdeploy": (
        rf"Input length \({_PROMPT}\) must be smaller than the model context length \({_WINDOW}",
    ),
    "tgi": (
        rf"(Input validation error: )?`inputs` (must have less than|tokens .*? <=) {_WINDOW}"
        rf".*? Given: {_PROMPT}",
    ),
}
_PATTERNS["openai"] = tuple(chain.from_iterable(_PATTERNS.values()))  # it may be any of them
# A cloud may pass on the error of another, so all of these are tried for each.
_CLOUDS = (
    rf"max_\w*tokens is too large: {_REPLY}\b",  # OpenAI
    rf"Input tokens exceed the configured limit of {_WINDOW} tokens.*? resulted in {_PROMPT}",
    rf"prompt is too long: {_PROMPT} tokens > {_WINDOW}",  # Anthropic
    rf"max_tokens: {_REPLY} > \d+",
    rf"The input token count (\({_PROMPT}\) )?exceeds the maximum number \D*{_WINDOW}",  # Gemini
    rf"This endpoint's maximum context length is {_WINDOW} tokens",  # OpenRouter
)
_PATTERNS |= {cloud.name: _CLOUDS for cloud in CLOUDS}

# llama.cpp fails every running request with this when their shared pool is full.
_FULL_POOL = "Context size has been exceeded"
ENGINE_BUSY = "engine_busy"


def overflow_in(dialect: Dialect, message: str, error: Mapping[str, object]) -> ApiError | None:
    """`error` is the engine's error object, if it sent one. No number is guessed."""
    if message.startswith(_FULL_POOL):
        message = "The engine's cache is full of other requests. Try again soon."
        return ApiError(503, ENGINE_BUSY, message, retry_after=1)
    match error:
        case {"type": "exceed_context_size_error", "n_prompt_tokens": int(n), "n_ctx": int(window)}:
            return ContextLengthExceeded(message, n, window)
    for pattern in (*_PATTERNS.get(dialect.name, ()), *_OPENAI):
        if found := re.match(pattern, message):
            return _from_numbers(message, {k: int(v) for k, v in found.groupdict().items() if v})
    if error.get("code") == "context_length_exceeded":
        return ContextLengthExceeded(message)
    return None


def _from_numbers(message: str, numbers: Mapping[str, int]) -> ContextLengthExceeded:
    prompt, window = numbers.get("prompt"), numbers.get("window")
    if "reply" in numbers or (prompt and window and prompt < window):
        return MaxTokensTooLarge(message, window=window)
    return ContextLengthExceeded(message, prompt, window)
