"""Writes a BERT embedding or rerank model as a GGUF file, for llama.cpp."""

import json
from pathlib import Path

import gguf
from safetensors.numpy import load_file

from benchmarks.peers.gguf_file import finish_file

_RANKING_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}


def write_bert_gguf(folder: Path, path: Path) -> Path:
    """A model with a classifier ranks. Any other embeds, with the mean of its tokens."""
    config = json.loads((folder / "config.json").read_text())
    tensors = load_file(folder / "model.safetensors")
    ranks = "classifier.weight" in tensors
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.RANK if ranks else gguf.PoolingType.MEAN)
    writer.add_token_type_count(config["type_vocab_size"])
    _add_tokenizer(writer, folder)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, weights in tensors.items():
        module, _, kind = name.removeprefix("bert.").rpartition(".")
        if kind == "position_ids" or (module in _RANKING_HEAD and not ranks):
            continue
        theirs = _RANKING_HEAD.get(module) or names.get_name(module)
        assert theirs, f"llama.cpp has no name for {name}"
        writer.add_tensor(f"{theirs}.{kind}", weights)
    return finish_file(writer, path)


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    """WordPiece marks a piece that continues a word, and llama.cpp one that begins a word."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    pieces, types = [], []
    for token in sorted(vocabulary, key=vocabulary.get):
        is_word = token not in special and not token.startswith("##")
        pieces.append(f"▁{token}" if is_word else token.removeprefix("##"))
        types.append(gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL)
    writer.add_tokenizer_model("bert")
    writer.add_token_list(pieces)
    writer.add_token_types(types)
    writer.add_bos_token_id(vocabulary["[CLS]"])
    writer.add_eos_token_id(vocabulary["[SEP]"])
    writer.add_sep_token_id(vocabulary["[SEP]"])
    writer.add_unk_token_id(vocabulary["[UNK]"])
    writer.add_pad_token_id(vocabulary["[PAD]"])
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(False)  # or a second [SEP] would follow a query
