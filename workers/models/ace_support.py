"""The models that the ACE engine serves. The engine and the runtime `auto` both read this table."""

from collections.abc import Collection

from workers.models.config import Config

# By the name in a config's `architectures`: the class in `workers.engine.models.families`.
ARCHITECTURES = {
    "LlamaForCausalLM": "llama:Llama",
    "MistralForCausalLM": "mistral:Mistral",
    "MixtralForCausalLM": "mistral:Mixtral",
    "SmolLM3ForCausalLM": "smollm:SmolLM3",
    "Qwen2ForCausalLM": "qwen:Qwen2",
    "Qwen3ForCausalLM": "qwen:Qwen3",
    "Qwen3MoeForCausalLM": "qwen:Qwen3Moe",
    "Qwen3_5ForCausalLM": "qwen3_5:Qwen35",
    "Qwen3_5ForConditionalGeneration": "qwen3_5:Qwen35",
    "Qwen3_5MoeForCausalLM": "qwen3_5:Qwen35Moe",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5:Qwen35Moe",
    "Gemma3ForCausalLM": "gemma:Gemma3",
    "Gemma3ForConditionalGeneration": "gemma:Gemma3",
    "GraniteForCausalLM": "granite:Granite",
    "GraniteMoeForCausalLM": "granite:GraniteMoe",
    "GraniteMoeSharedForCausalLM": "granite:GraniteMoe",
    "GraniteMoeHybridForCausalLM": "granite:GraniteHybrid",
    "DeepseekV4ForCausalLM": "deepseek:DeepSeekV4",
}

# The engine runs only small checkpoints of these, so `auto` never gives it one.
EXPERIMENTAL = ("DeepseekV4ForCausalLM",)

# "dynamic" and "longrope" change with a sequence's length, which would outdate cached keys.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def ace_problem(checkpoint: Config, files: Collection[str]) -> str:
    """Why the engine would refuse a model, or "". It may still refuse a rare setting at start."""
    architecture = checkpoint.architecture or "unnamed"
    config = checkpoint.of_language_model()
    rope = config.section("rope_parameters", "rope_scaling").word("rope_type", "type") or "default"
    quantization = config.section("quantization_config")
    if architecture not in ARCHITECTURES:
        return f"does not serve the architecture {architecture}"
    if architecture in EXPERIMENTAL:
        return f"runs only small test checkpoints of {architecture}"
    if rope not in ROPE_TYPES:
        return f"does not serve the RoPE type {rope}"
    if quantization.values and not _is_fp8(quantization):
        return f"does not load checkpoints quantized with {quantization.word('quant_method')}"
    if "pytorch_model.bin" in files and not any(name.endswith(".safetensors") for name in files):
        return "loads only safetensors"
    return ""


def _is_fp8(quantization: Config) -> bool:
    if quantization.text("quant_method") != "compressed-tensors":
        return quantization.text("quant_method") == "fp8"
    groups = quantization.section("config_groups")
    weights = (groups.section(name).section("weights") for name in groups.values)
    return all((each.text("type"), each.count("num_bits")) == ("float", 8) for each in weights)
