"""Model folders that hold only a config and a template, and weights that take no disk."""

import json

import gguf
import numpy as np

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
SMALL = LLAMA_8B | {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4}
ENCODER = {
    "architectures": ["BertModel"],
    "model_type": "bert",
    "hidden_size": 384,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
    "vocab_size": 30522,
    "max_position_embeddings": 512,
}
HERMES = "{{ tools }} <tool_call>{{ call | tojson }}</tool_call>"
THINKING = HERMES + "{% if enable_thinking is false %}<think></think>{% endif %}"


def write_model(folder, config, template=HERMES, weight_bytes=0):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    if weight_bytes:
        with (folder / "model.safetensors").open("wb") as weights:
            weights.truncate(weight_bytes)
    return str(folder)


def write_adapter(folder, rank):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank}))
    return str(folder)


def write_gguf(path, architecture="llama", tensor="output.weight", pooling=None):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(4)
    writer.add_context_length(8192)
    writer.add_embedding_length(256)
    writer.add_head_count(8)
    if pooling is None:
        writer.add_head_count_kv(2)
    else:
        writer.add_pooling_type(pooling)
    writer.add_token_list(["a", "b"])
    writer.add_token_scores([0.0, 1.0])
    writer.add_chat_template(HERMES)
    writer.add_tensor(tensor, np.zeros((4, 8), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
