"""Compares the parsers that `auto` chooses with those in vLLM's recipes.

RECIPES is a checkout of vllm-project/recipes, and TEMPLATES is `models/templates` of llama.cpp.
Each config is the default of transformers' class for the model's type.
"""

import re
import tempfile
from pathlib import Path

import click
import yaml
from transformers import AutoConfig

from bus.model_facts import ModelQuery
from workers.models.facts import read_facts

# By recipe: the model's type, and the template of the model or of another size of it.
MODELS = {
    "ByteDance-Seed/Seed-OSS-36B-Instruct": ("seed_oss", "ByteDance-Seed-OSS"),
    "Google/gemma-4-31B-it": ("gemma4", "google-gemma-4-31B-it"),
    "LiquidAI/LFM2.5-1.2B-Instruct": ("lfm2", "LFM2.5-Instruct"),
    "LiquidAI/LFM2.5-8B-A1B": ("lfm2_moe", "LFM2.5-8B-A1B"),
    "MiniMaxAI/MiniMax-M2": ("minimax_m2", "MiniMax-M2"),
    "MiniMaxAI/MiniMax-M3": ("minimax_m3_vl", "MiniMax-M3"),
    "Qwen/Qwen3-8B": ("qwen3", "Qwen-Qwen3-0.6B"),
    "Qwen/Qwen3-30B-A3B": ("qwen3_moe", "Qwen-Qwen3-0.6B"),
    "Qwen/Qwen3-Coder-480B-A35B-Instruct": ("qwen3_moe", "Qwen3-Coder"),
    "Qwen/Qwen3.5-4B": ("qwen3_5", "Qwen3.5-4B"),
    "Qwen/Qwen3.5-397B-A17B": ("qwen3_5_moe", "Qwen3.5-4B"),
    "deepseek-ai/DeepSeek-R1": ("deepseek_v3", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"),
    "deepseek-ai/DeepSeek-V3.1": ("deepseek_v3", "deepseek-ai-DeepSeek-V3.1"),
    "deepseek-ai/DeepSeek-V3.2": ("deepseek_v32", "deepseek-ai-DeepSeek-V3.2"),
    "deepseek-ai/DeepSeek-V4-Flash": ("deepseek_v4", "deepseek-ai-DeepSeek-V4"),
    "inclusionAI/Ling-3.0-flash": ("bailing_hybrid", "inclusionai-ling-3.0-flash"),
    "meta-models/Muse-Glimmer-30B": ("muse_glimmer", "muse-glimmer"),
    "mistralai/Ministral-3-8B-Reasoning-2512": (
        "mistral3",
        "mistralai-Ministral-3-14B-Reasoning-2512",
    ),
    "moonshotai/Kimi-K2-Instruct": ("deepseek_v3", "Kimi-K2-Instruct"),
    "moonshotai/Kimi-K2-Thinking": ("deepseek_v3", "Kimi-K2-Thinking"),
    "nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16": (
        "nemotron_h",
        "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    ),
    "openai/gpt-oss-120b": ("gpt_oss", "openai-gpt-oss-120b"),
    "poolside/Laguna-XS.2": ("laguna", "poolside-Laguna-XS.2"),
    "stepfun-ai/Step-3.5-Flash": ("step3p5", "StepFun3.5-Flash"),
    "tencent/Hy3": ("hy_v3", "tencent-Hy3"),
    "thinkingmachines/Inkling": ("inkling_mm_model", "thinkingmachines-Inkling"),
    "zai-org/GLM-4.6": ("glm4_moe", "GLM-4.6"),
    "zai-org/GLM-4.7": ("glm4_moe", "GLM-4.7-Flash"),
}


def recipe_parsers(path: Path) -> tuple[str | None, ...]:
    features = yaml.safe_load(path.read_text())["features"]
    arguments = " ".join(
        word
        for name in ("tool_calling", "reasoning")
        for word in features.get(name, {}).get("args", ())
    )
    found = (
        re.search(rf"--{kind}-parser[ =](\S+)", arguments) for kind in ("tool-call", "reasoning")
    )
    return tuple(match[1] if match else None for match in found)


def chosen_parsers(model_type: str, template: Path) -> tuple[str | None, ...]:
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(model_type).save_pretrained(folder)
        Path(folder, "chat_template.jinja").write_text(template.read_text())
        facts = read_facts(ModelQuery(model=folder))
    return facts.tool_parser, facts.reasoning_parser


@click.command(help=__doc__)
@click.argument("recipes", type=click.Path(exists=True, path_type=Path))
@click.argument("templates", type=click.Path(exists=True, path_type=Path))
def main(recipes: Path, templates: Path) -> None:
    same = 0
    for model, (model_type, template) in MODELS.items():
        given = recipe_parsers(recipes / "models" / f"{model}.yaml")
        chosen = chosen_parsers(model_type, templates / f"{template}.jinja")
        same += given == chosen
        click.echo(f"{model}: {chosen}" + (f", but its recipe has {given}" * (given != chosen)))
    click.echo(f"{same} of {len(MODELS)} are the same.")


if __name__ == "__main__":
    main()
