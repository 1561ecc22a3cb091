"""Chooses vLLM's tool and reasoning parsers from a model's chat template and its type.

The template comes first, since a fine-tuned model often has another format than its family.
"""

from typing import NamedTuple


class Parsers(NamedTuple):
    tool: str | None = None
    reasoning: str | None = None


# Formats with tokens of their own: all that a template must contain, and its parsers. The first
# row that matches wins.
_BY_MARKERS: list[tuple[tuple[str, ...], Parsers]] = [
    (("<|channel|>", "<|call|>"), Parsers("openai")),  # vLLM parses this reasoning unasked
    (("<|channel>", "<|tool_call>"), Parsers("gemma4", "gemma4")),
    (("<start_function_call>",), Parsers("functiongemma")),
    (("<mm:think>",), Parsers("minimax_m3", "minimax_m3")),
    (("<minimax:tool_call>",), Parsers("minimax_m2", "minimax_m2")),
    (("<seed:tool_call>",), Parsers("seed_oss", "seed_oss")),
    (("<|tool_calls_section_begin|>", "<think>"), Parsers("kimi_k2", "kimi_k2")),
    (("<|tool_calls_section_begin|>",), Parsers("kimi_k2")),
    (("[TOOL_CALLS]", "[THINK]"), Parsers("mistral", "mistral")),
    (("[TOOL_CALLS]",), Parsers("mistral")),
    (("[gMASK]", "</arg_key><arg_value>"), Parsers("glm47", "glm45")),
    (("[gMASK]", "<arg_key>"), Parsers("glm45", "glm45")),
    (("<role>ASSISTANT</role>", "<arg_key>"), Parsers("ling3", "ling3")),
    (("truncate_history_thinking", "<function="), Parsers("qwen3_coder", "nemotron_v3")),
    (("<|START_ACTION|>",), Parsers("cohere_command3", "cohere_command3")),
    (("<|tools_prefix|>",), Parsers("apertus")),
    (("<|start_of_role|>", "<tool_call>"), Parsers("granite4")),
    (("<|start_of_role|>", "tools"), Parsers("granite")),
    (("<|header_start|>", "tools"), Parsers("llama4_pythonic")),
    (("<|start_header_id|>", "ipython"), Parsers("llama3_json")),
    (("<|tool|>", "<|/tool|>"), Parsers("phi4_mini_json")),
]

# Families that have one format, which may be in vLLM's code and not in a template.
_BY_TYPE = {
    "deepseek_v32": Parsers("deepseek_v32", "deepseek_v3"),
    "deepseek_v4": Parsers("deepseek_v4", "deepseek_v4"),
    "gemma4": Parsers("gemma4", "gemma4"),
    "gemma4_unified": Parsers("gemma4", "gemma4"),
    "glm4_moe": Parsers("glm45", "glm45"),
    "glm4_moe_lite": Parsers("glm47", "glm45"),
    "glm4v_moe": Parsers("glm45", "glm45"),
    "glm_moe_dsa": Parsers("glm47", "glm45"),
    "gpt_oss": Parsers("openai"),
    "hy_v3": Parsers("hy_v3", "hy_v3"),
    "inkling_mm_model": Parsers("inkling", "inkling"),
    "kimi_k25": Parsers("kimi_k2", "kimi_k2"),
    "kimi_k3": Parsers("kimi_k3", "kimi_k3"),
    "laguna": Parsers("poolside_v1", "poolside_v1"),
    "lfm2": Parsers("lfm2"),
    "minimax_m2": Parsers("minimax_m2", "minimax_m2"),
    "muse_glimmer": Parsers("muse_glimmer", "muse_glimmer"),
    "seed_oss": Parsers("seed_oss", "seed_oss"),
    "step3p5": Parsers("step3p5", "step3p5"),
    "step3p7": Parsers("step3p5", "step3p5"),
}

# Families whose formats vary. This is the usual one, for a model that comes with no template.
_WITHOUT_TEMPLATE = {
    **dict.fromkeys(("mistral", "mistral3", "mistral4", "ministral3"), Parsers("mistral")),
    **dict.fromkeys(("qwen2", "qwen3_next"), Parsers("hermes")),
    **dict.fromkeys(("qwen3", "qwen3_moe"), Parsers("hermes", "qwen3")),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), Parsers("qwen3_coder", "qwen3")),
    "kimi_k2": Parsers("kimi_k2"),
    "llama4": Parsers("llama4_pythonic"),
}


def choose_parsers(model_type: str, template: str) -> Parsers:
    family = model_type.removesuffix("_text")
    for markers, parsers in _BY_MARKERS:
        if all(marker in template for marker in markers):
            return parsers
    if family in _BY_TYPE:
        return _BY_TYPE[family]
    # Other makers use this architecture too, and vLLM refuses a parser whose tokens they lack.
    if family == "deepseek_v3" and (not template or "tool▁calls" in template):
        return _deepseek(template)
    if family == "lfm2_moe":
        return Parsers("lfm2", "qwen3" if "<think>" in template else None)
    if not template:
        return _WITHOUT_TEMPLATE.get(family, Parsers())
    return Parsers(_tool_parser(template), _reasoning_parser(template))


def _deepseek(template: str) -> Parsers:
    """V3, R1 and V3.1 are one architecture. Only V3.1 has a switch for thinking."""
    if "thinking" in template:
        return Parsers("deepseek_v31", "deepseek_v3")
    return Parsers("deepseek_v3", "deepseek_r1" if "</think>" in template else "deepseek_v3")


def _tool_parser(template: str) -> str | None:
    if "<|tool_call_start|>" in template:
        return "lfm2"
    if "<tool_call>" not in template:
        return None
    if "<arg_key>" in template:
        return "glm45"
    return "qwen3_coder" if "<function=" in template else "hermes"


def _reasoning_parser(template: str) -> str | None:
    """These parsers take a reply with no `</think>` for reasoning, so a mention is not enough."""
    if "enable_thinking" in template and "<think>" in template:
        return "qwen3"
    opens_thinking = "<think>" in template.rpartition("add_generation_prompt")[2]
    return "deepseek_r1" if opens_thinking else None
