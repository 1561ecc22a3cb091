"""Facts about the engines that the tests cannot run, as each one's source states them.

Field lists hold OpenAI's standard fields and all that the gateway may send, where the engine has
them. An engine's other extensions are left out.
"""

from dataclasses import dataclass


def names(text):
    return frozenset(text.split())


@dataclass(frozen=True, kw_only=True)
class Schema:
    repository: str
    commit: str
    path: str
    owned_by: str  # in /v1/models. TGI gives the name of its model.
    refuses_unknown: bool = False
    reports_cached: bool = False
    chat: frozenset[str]
    completions: frozenset[str]
    function: frozenset[str] = names("name description parameters")
    efforts: frozenset[str] = frozenset()


_SHARED = "model stream max_tokens temperature top_p stop seed frequency_penalty "

SCHEMAS = {
    "sglang": Schema(
        repository="sgl-project/sglang",
        commit="0037f30ce29aa5266987383c9fba24776db69cef",
        path="python/sglang/srt/entrypoints/openai/protocol.py",
        owned_by="sglang",
        reports_cached=True,
        chat=names(
            _SHARED + "messages max_completion_tokens n presence_penalty logit_bias logprobs "
            "top_logprobs response_format stream_options user tools tool_choice top_k min_p "
            "parallel_tool_calls reasoning_effort continue_final_message chat_template_kwargs "
            "cache_salt"
        ),
        completions=names(
            _SHARED + "prompt best_of echo logit_bias logprobs n presence_penalty suffix user "
            "stream_options top_k min_p response_format cache_salt"
        ),
        function=names("name description parameters strict"),
        efforts=names("none minimal low medium high xhigh max"),
    ),
    "trtllm": Schema(
        repository="NVIDIA/TensorRT-LLM",
        commit="2d60e5640c239dc937b2742ef7eae27b57c54b2a",
        path="tensorrt_llm/serve/openai_protocol.py",
        owned_by="tensorrt_llm",
        refuses_unknown=True,
        reports_cached=True,
        chat=names(
            _SHARED + "messages max_completion_tokens n presence_penalty logit_bias logprobs "
            "top_logprobs response_format stream_options user tools tool_choice top_k min_p "
            "reasoning_effort add_generation_prompt chat_template_kwargs cache_salt"
        ),
        completions=names(
            _SHARED + "prompt best_of echo logit_bias logprobs n presence_penalty suffix user "
            "stream_options top_k min_p response_format"
        ),
        efforts=names("low medium high"),
    ),
    "ollama": Schema(
        repository="ollama/ollama",
        commit="fb30760996871fa9460115c753afd2c60d4ab0f7",
        path="openai/openai.go",
        owned_by="library",
        chat=names(
            _SHARED + "messages presence_penalty logprobs top_logprobs response_format "
            "stream_options tools reasoning_effort"
        ),
        completions=names(_SHARED + "prompt presence_penalty stream_options suffix logprobs"),
        efforts=names("none minimal low medium high xhigh ultra max"),
    ),
    "lmdeploy": Schema(
        repository="InternLM/lmdeploy",
        commit="1263d5cd889b7ad500e85b8eb20401327a4516ab",
        path="lmdeploy/serve/openai/protocol.py",
        owned_by="lmdeploy",
        reports_cached=True,
        chat=names(
            _SHARED + "messages max_completion_tokens n presence_penalty logit_bias logprobs "
            "top_logprobs response_format stream_options user tools tool_choice top_k min_p "
            "parallel_tool_calls reasoning_effort chat_template_kwargs"
        ),
        completions=names(
            _SHARED + "prompt max_completion_tokens echo logprobs n presence_penalty suffix user "
            "stream_options top_k min_p"
        ),
        efforts=names("low medium high max"),
    ),
    "tgi": Schema(
        repository="huggingface/text-generation-inference",
        commit="db931fcf42da018a3657580c64bf2720f167f9ab",
        path="router/src/lib.rs",
        owned_by="org/model",
        chat=names(
            _SHARED + "messages max_completion_tokens n presence_penalty logit_bias logprobs "
            "top_logprobs response_format stream_options tools tool_choice"
        ),
        completions=names(_SHARED + "prompt suffix"),
    ),
}
