"""The models that the ACE engine serves. The engine and the runtime `auto` both read this table."""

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
}
