"""The table of model families: which definition serves each `architectures` name."""

from workers.engine.models.llama import Llama

FAMILIES = {
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Llama,
    "Qwen2ForCausalLM": Llama,
}
