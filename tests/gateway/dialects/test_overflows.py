"""Each engine's words for a full window: 1,024 tokens here, and prompts of 2,000 or of 500."""

import json
import re

import pytest

from gateway.apis.messages import Messages
from gateway.dialects import DIALECTS
from gateway.errors import ContextLengthExceeded, MaxTokensTooLarge
from gateway.upstream.errors import refusal

MAXIMUM = "This model's maximum context length is 1024 tokens"
TOO_LONG = [
    ("vllm", f"{MAXIMUM}. However, your prompt contains 2000 input tokens, which exceeds this."),
    ("vllm", f"{MAXIMUM}. However, your request has 2000 input tokens."),
    ("vllm", "The decoder prompt (length 2000) is longer than the maximum model length of 1024."),
    ("ace", f"{MAXIMUM}. However, your messages resulted in 2000 tokens."),
    ("openai", f"{MAXIMUM}. However, you requested 2100 tokens (2000 in the messages, 100 in"),
    ("sglang", "The input (2000 tokens) is longer than the model's context length (1024 tokens)."),
    ("sglang", "Input length (2000 tokens) exceeds the maximum allowed length (1024 tokens)."),
    (
        "trtllm",
        "The sum of prompt length (2000.0), query length (0) should not exceed "
        "max_num_tokens (1024)",
    ),
    ("lmdeploy", "Input length (2000) must be smaller than the model context length (1024)."),
    ("tgi", "Input validation error: `inputs` must have less than 1024 tokens. Given: 2000"),
    (
        "llamacpp",
        {
            "message": "the request exceeds the available context size",
            "type": "exceed_context_size_error",
            "n_prompt_tokens": 2000,
            "n_ctx": 1024,
        },
    ),
    (
        "llamacpp",
        "input (2000 tokens) is too large to process. increase the physical batch size "
        "(current batch size: 1024)",
    ),
]
UNCOUNTED = [
    ("vllm", f"{MAXIMUM}. However, your prompt contains at least 1025 input tokens.", 1024),
    (
        "vllm",
        f"{MAXIMUM}. However, your prompt contains 90000 characters (more than 81920 characters, "
        "which is the upper bound for 1024 input tokens).",
        1024,
    ),
    ("ace", f"{MAXIMUM}. However, your messages resulted in 5000 tokens (estimated).", 1024),
    ("ollama", "the input length exceeds the context length", None),
    ("openai", {"message": "Too long.", "code": "context_length_exceeded"}, None),
]
NO_ROOM_TO_REPLY = [
    ("vllm", "max_tokens=32000 cannot be greater than max_model_len=1024."),
    (
        "vllm",
        f"{MAXIMUM}. However, you requested 1000 output tokens and your prompt contains at least "
        "25 input tokens.",
    ),
    (
        "sglang",
        "max_completion_tokens is too large: 32000.This model supports at most 1024 "
        "completion tokens.",
    ),
    (
        "sglang",
        f"Requested token count exceeds the model's maximum context length. {MAXIMUM} on this "
        "server. You requested a total of 1500 tokens: 500 tokens from the input messages and "
        "1000 tokens for the completion.",
    ),
    (
        "tgi",
        "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 1024. "
        "Given: 500 `inputs` tokens and 1000 `max_new_tokens`",
    ),
]


def read(engine, error):
    body = {"error": error if isinstance(error, dict) else {"message": error}}
    return refusal(400, json.dumps(body).encode(), dialect=DIALECTS[engine])


@pytest.mark.parametrize(("engine", "message"), TOO_LONG)
def test_a_prompt_that_is_too_long_gives_its_length_and_the_window(engine, message):
    for error in (read(engine, message), read("openai", message)):
        assert type(error) is ContextLengthExceeded
        assert (error.prompt_tokens, error.window) == (2000, 1024)


@pytest.mark.parametrize(("engine", "message", "window"), UNCOUNTED)
def test_a_number_that_the_engine_does_not_give_is_not_invented(engine, message, window):
    error = read(engine, message)
    assert (type(error), error.prompt_tokens, error.window) == (ContextLengthExceeded, None, window)
    shown = json.loads(Messages.error(error))["error"]["message"]
    assert shown.startswith("prompt is too long")
    assert re.findall(r"\d+", shown) == ([str(window)] if window else [])


@pytest.mark.parametrize(("engine", "message"), NO_ROOM_TO_REPLY)
def test_a_limit_that_does_not_fit_is_told_apart_so_that_it_can_be_dropped(engine, message):
    error = read(engine, message)
    assert (type(error), error.prompt_tokens, error.window) == (MaxTokensTooLarge, None, 1024)


@pytest.mark.parametrize("engine", DIALECTS)
@pytest.mark.parametrize(
    "prompt", ["What is a context window?", MAXIMUM, "context_length_exceeded"]
)
def test_an_error_that_quotes_the_prompt_is_no_overflow(engine, prompt):
    assert read(engine, f"Invalid message: {{'content': '{prompt}'}}").code == "engine_error"
