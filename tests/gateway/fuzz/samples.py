"""A good request for each client API, with every feature that the gateway reads."""

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
FUNCTION = {"name": "read", "description": "Reads a file.", "parameters": SCHEMA}
CALL = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": '{"path":"a"}'}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
SHARED = {"model": "chat", "stream": False, "cache_salt": "s", "prompt_cache_key": "session"}

CHAT = {
    **SHARED,
    "stream_options": {"include_usage": True},
    "chat_template_kwargs": {"enable_thinking": False},
    "tools": [{"type": "function", "function": FUNCTION, "cache_control": {"type": "ephemeral"}}],
    "messages": [
        {"role": "system", "content": "Be brief. " * 70},
        {
            "role": "user",
            "name": "ada",
            "content": [{"type": "text", "text": "Look"}, {"image_url": {"url": "data:,"}}],
        },
        {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "Empty."},
    ],
}
MESSAGES = {
    **SHARED,
    "max_tokens": 9,
    "metadata": {"user_id": "user_1_account__session_2"},
    "system": [{"type": "text", "text": "x-anthropic-billing-header: 1\nBe brief."}],
    "tools": [{"name": "read", "description": "Reads a file.", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "read", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled"},
    "stop_sequences": ["END"],
    "output_config": {"effort": "low", "format": {"schema": SCHEMA}},
    "messages": [
        {
            "role": "user",
            "content": [IMAGE, {"type": "document", "source": {"type": "text", "data": "A"}}],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm"},
                {"type": "tool_use", "id": "c1", "name": "read", "input": {"path": "a"}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c1", "content": [IMAGE]}],
        },
    ],
}
RESPONSES = {
    **SHARED,
    "instructions": "Be brief.",
    "metadata": {"a": "b"},
    "max_output_tokens": 9,
    "reasoning": {"effort": "low"},
    "text": {"format": {"type": "json_schema", "name": "out", "schema": SCHEMA}},
    "tool_choice": {"type": "function", "name": "read"},
    "tools": [
        {"type": "function", **FUNCTION},
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "a"}},
        {"type": "namespace", "name": "files", "tools": [{"type": "function", **FUNCTION}]},
        {"type": "web_search"},
    ],
    "input": [
        {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "c1", "name": "read", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "c2", "name": "patch", "input": "+a"},
        {"type": "function_call_output", "call_id": "c1", "output": "Empty."},
    ],
}
FOUND = [{"type": "function", **FUNCTION, "defer_loading": True}]
AGENT = {
    **SHARED,
    "store": True,
    "previous_response_id": None,
    "input": [
        {"type": "additional_tools", "tools": [{"type": "tool_search", "execution": "client"}]},
        {"type": "agent_message", "id": "a", "author": "scout", "content": "Look."},
        {"type": "tool_search_call", "call_id": "c1", "arguments": {"query": "read"}},
        {"type": "tool_search_output", "call_id": "c1", "tools": FOUND},
        {"type": "configuration_update", "reasoning": {"effort": "low"}, "tools": {"add": FOUND}},
        {"type": "hologram", "frames": [1, {"caption": "A"}]},
    ],
}
REQUESTS = {
    "chat/completions": [CHAT],
    "completions": [{**SHARED, "prompt": prompt} for prompt in ("Once", ["a", "b"], [1, 2, 3])],
    "embeddings": [{**SHARED, "input": ["a", "b"]}],
    "rerank": [{**SHARED, "query": "a", "documents": ["b"]}],
    "messages": [MESSAGES],
    "messages/count_tokens": [MESSAGES],
    "responses": [RESPONSES, AGENT],
    "responses/input_tokens": [RESPONSES],
}

USAGE = {"prompt_tokens": 9, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 4}}
SAID = {"content": "Hi é", "reasoning_content": "Hm", "tool_calls": [{"index": 0, **CALL}]}
REPLY = {
    "choices": [{"index": 0, "message": SAID, "finish_reason": "stop", "stop_reason": "END"}],
    "usage": USAGE,
    "timings": {"cache_n": 4},
}
CHUNKS = [
    *({"choices": [{"index": 0, "delta": {name: value}}]} for name, value in SAID.items()),
    {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}], "timings": {"cache_n": 4}},
    {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 3}},
]
