"""The choice of vLLM's parsers. `benchmarks.parser_choices` tries real templates."""

import pytest

from tests.workers.models.folders import HERMES, THINKING
from workers.models.parsers import choose_parsers

OPENS_THINKING = "{% if add_generation_prompt %}<think>{% endif %}"
KEEPS_OLD_THINKING = "<think>{{ earlier }}</think>{% if add_generation_prompt %}{% endif %}"


@pytest.mark.parametrize(
    ("model_type", "template", "parsers"),
    [
        ("qwen3", THINKING, ("hermes", "qwen3")),
        ("qwen3_moe", HERMES + KEEPS_OLD_THINKING, ("hermes", None)),
        ("qwen3_moe", HERMES + OPENS_THINKING, ("hermes", "deepseek_r1")),
        ("qwen3_moe", "<tool_call><function=", ("qwen3_coder", None)),
        ("llama", "<|start_header_id|>ipython", ("llama3_json", None)),
        ("llama", HERMES, ("hermes", None)),
        ("llama", "{{ messages }}", (None, None)),
        ("glm4_moe", "[gMASK]</arg_key>\n<arg_value>", ("glm45", "glm45")),
        ("glm4_moe", "[gMASK]</arg_key><arg_value>", ("glm47", "glm45")),
        ("deepseek_v3", OPENS_THINKING + "</think>tool▁calls", ("deepseek_v3", "deepseek_r1")),
        ("deepseek_v3", "{% if thinking %}<think>tool▁calls", ("deepseek_v31", "deepseek_v3")),
        ("deepseek_v3", "{{ messages }}", (None, None)),
        ("deepseek_v3", "<|tool_calls_section_begin|>", ("kimi_k2", None)),
        ("deepseek_v32", "", ("deepseek_v32", "deepseek_v3")),
        ("qwen3_5_text", "", ("qwen3_coder", "qwen3")),
    ],
)
def test_the_template_decides_and_then_the_family(model_type, template, parsers):
    assert choose_parsers(model_type, template) == parsers
