"""Each engine's words for a full window: 1,024 tokens here, and prompts of 2,000 or of 500."""

import json

import pytest

from gateway.errors import ContextLengthExceeded, MaxTokensTooLarge
from gateway.upstream.errors import refusal

TOO_LONG = {
    "vllm": "This model's maximum context length is 1024 tokens. However, your prompt contains "
    "at least 2000 input tokens, which exceeds this limit even without any output tokens.",
    "sglang": "The input (2000 tokens) is longer than the model's context length (1024 tokens).",
    "trtllm": "The sum of prompt length (2000.0), query length (0) should not exceed "
    "max_num_tokens (1024)",
    "lmdeploy": "Input length (2000) must be smaller than the model context length (1024).",
    "tgi": "Input validation error: `inputs` must have less than 1024 tokens. Given: 2000",
}
NO_ROOM_TO_REPLY = {
    "vllm": "max_tokens=32000 cannot be greater than max_model_len=1024.",
    "sglang": "max_completion_tokens is too large: 32000.This model supports at most 1024 "
    "completion tokens.",
    "sglang, in sum": "Requested token count exceeds the model's maximum context length of 1024 "
    "tokens. You requested a total of 1500 tokens: 500 tokens from the input messages and 1000 "
    "tokens for the completion.",
    "tgi": "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 1024. "
    "Given: 500 `inputs` tokens and 1000 `max_new_tokens`",
}


def read(message):
    return refusal(400, json.dumps({"message": message}).encode(), b"", 7, None)


@pytest.mark.parametrize("engine", TOO_LONG)
def test_a_prompt_that_is_too_long_gives_its_length_and_the_window(engine):
    error = read(TOO_LONG[engine])
    assert type(error) is ContextLengthExceeded, (
        "add its words to _SAYS_OVERFLOW and _BEFORE_WINDOW"
    )
    assert (error.prompt_tokens, error.window) == (2000, 1024)


@pytest.mark.parametrize("engine", NO_ROOM_TO_REPLY)
def test_a_limit_that_does_not_fit_is_told_apart_so_that_it_can_be_dropped(engine):
    error = read(NO_ROOM_TO_REPLY[engine])
    assert (type(error), error.window) == (MaxTokensTooLarge, 1024)
