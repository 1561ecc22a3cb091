"""The models that the ACE engine serves. The engine and the runtime `auto` both read this table."""

# By the name in a config's `architectures`: the class in `workers.engine.models.families`.
ARCHITECTURES = {
    "LlamaForCausalLM": "llama:Llama",
    "MistralForCausalLM": "mistral:Mistral",
    "Qwen2ForCausalLM": "qwen:Qwen2",
    "Qwen3ForCausalLM": "qwen:Qwen3",
    "Gemma3ForCausalLM": "gemma:Gemma3",
    "Gemma3ForConditionalGeneration": "gemma:Gemma3",
    "GraniteMoeHybridForCausalLM": "granite:GraniteHybrid",
}
