"""What each layer of a model caches, and how many weights it has, from its config alone."""

from collections import Counter
from collections.abc import Iterator

from msgspec import structs

from bus.model_facts import AttentionLayers, StateLayers
from workers.models.config import Config

MAX_LAYERS = 1024

_FULL, _SLIDING, _STATE, _MLP, _EXPERTS = "full", "sliding", "state", "mlp", "moe"
# By a name in `layer_types`, or a letter in `hybrid_override_pattern`. Any other counts as full.
_KINDS = {
    **dict.fromkeys(("sliding_attention", "chunked_attention"), _SLIDING),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "M"), _STATE),
    **dict.fromkeys(("mlp", "-"), _MLP),
    **dict.fromkeys(("moe", "E"), _EXPERTS),
}


def attention_layers(config: Config) -> tuple[AttentionLayers, ...]:
    kinds = _layer_kinds(config)
    own_cache = kinds[: len(kinds) - config.count("num_kv_shared_layers")]
    found = Counter(
        layers
        for number, kind in enumerate(own_cache)
        if kind in (_FULL, _SLIDING)
        for layers in _attention(config, number, kind)
        if layers.kv_heads and layers.head_values
    )
    return tuple(structs.replace(layers, count=count) for layers, count in found.items())


def state_layers(config: Config) -> StateLayers | None:
    kinds = _layer_kinds(config)
    # Each layer of Falcon-H1 has both attention and Mamba.
    count = len(kinds) if config.text("model_type") == "falcon_h1" else kinds.count(_STATE)
    if not count:
        return None
    channels, recurrent = _state_shape(config)
    kernel = config.count("linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel", "conv_L_cache")
    return StateLayers(
        count=count,
        conv_values=channels * ((kernel or 4) - 1),
        recurrent_values=recurrent,
        is_float32=config.text("mamba_ssm_dtype", "mamba_ssm_cache_dtype") == "float32",
    )


def parameters(config: Config) -> int:
    """An estimate, for a model whose weights are not there to be measured."""
    kinds, hidden = _layer_kinds(config), config.hidden
    mixers = sum(kind in (_FULL, _SLIDING) for kind in kinds) * _attention_parameters(config)
    mixers += kinds.count(_STATE) * 3 * hidden * _state_shape(config)[0] * 7 // 10
    dense = config.count("intermediate_size", "n_inner") or 4 * hidden
    width = config.count("moe_intermediate_size") or dense
    sparse = (config.experts + config.count("n_shared_experts", "num_shared_experts")) * width
    sparse += config.count("shared_expert_intermediate_size", "shared_intermediate_size")
    if _MLP in kinds or _EXPERTS in kinds:  # these are layers of their own, with no gate
        mlps = 2 * (kinds.count(_MLP) * dense + kinds.count(_EXPERTS) * sparse)
    else:
        dense_layers = config.count("first_k_dense_replace") if config.experts else len(kinds)
        mlps = 3 * (dense_layers * dense + max(0, len(kinds) - dense_layers) * sparse)
    return config.vocabulary_values + mixers + mlps * hidden


def _layer_kinds(config: Config) -> list[str]:
    named = config.items("layer_types", "layers_block_type") or list(
        config.text("hybrid_override_pattern")
    )
    count = config.count("num_hidden_layers", "n_layer", "num_layers", "n_layers") or len(named)
    count = min(count, MAX_LAYERS)
    if len(named) >= count:
        return [_KINDS.get(str(name), _FULL) for name in named[:count]]
    return [_unnamed_kind(config, number) for number in range(count)]


def _unnamed_kind(config: Config, number: int) -> str:
    """Older configs give the pattern of their layers as a period, or as a list of numbers."""
    if not config.heads:
        return _STATE
    linear = config.section("linear_attn_config").items("kda_layers")  # counted from 1
    full = config.items("attn_layer_indices", "full_attn_idxs")
    period = config.count("full_attention_interval", "attn_layer_period")
    if linear or full:
        return _STATE if number + 1 in linear or (full and number not in full) else _FULL
    if period:
        offset = config.count("attn_layer_offset") or period - 1
        return _FULL if number % period == offset else _STATE
    if not _sliding_window(config) or config.values.get("use_sliding_window") is False:
        return _FULL
    period = config.count("sliding_window_pattern")
    if period:
        return _SLIDING if (number + 1) % period else _FULL
    return _SLIDING if config.text("model_type") in ("mistral", "phi3", "starcoder2") else _FULL


def _sliding_window(config: Config) -> int:
    return config.count("sliding_window", "attention_chunk_size")


def _attention(model: Config, number: int, kind: str) -> Iterator[AttentionLayers]:
    own = model.section("per_layer_config").section(str(number), f"{number:02}")
    config = Config(model.values | own.values)
    index = (config.count("index_head_dim") + 1) // 2  # sparse attention's keys, of one byte each
    if ratio := _compression(config, number):
        latent = config.head_dim
        yield AttentionLayers(kv_heads=1, head_values=-(-(latent + index) // ratio))
        yield AttentionLayers(
            kv_heads=1, head_values=latent, sliding_window=_sliding_window(config)
        )
    elif rank := config.count("kv_lora_rank"):
        yield AttentionLayers(
            kv_heads=1, head_values=rank + config.count("qk_rope_head_dim") + index
        )
    else:
        is_full = kind == _FULL
        heads = config.count("num_global_key_value_heads") if is_full else 0
        keys = (is_full and config.count("global_head_dim")) or config.head_dim
        yield AttentionLayers(
            kv_heads=heads or _kv_heads(config),
            head_values=keys + (config.count("v_head_dim") or keys),
            sliding_window=0 if is_full else _sliding_window(config),
        )


def _compression(config: Config, number: int) -> int:
    """How many tokens share one entry in a layer of DeepSeek V4. 0 in any other layer."""
    listed = config.items("compress_ratios")[number : number + 1]
    kind = config.items("layer_types")[number : number + 1]
    by_kind = config.section("compress_rates").count(*map(str, kind))
    return by_kind or next((ratio for ratio in listed if type(ratio) is int and ratio > 0), 0)


def _kv_heads(config: Config) -> int:
    named = config.count("num_key_value_heads", "num_attention_groups", "multi_query_group_num")
    return named or (1 if config.values.get("multi_query") else config.heads)


def _state_shape(config: Config) -> tuple[int, int]:
    """The channels of a layer's convolution, and the size of its recurrent state."""
    delta = config.section("linear_attn_config")
    heads = config.count("linear_num_value_heads", "linear_num_heads") or delta.count("num_heads")
    if heads:
        size = config.count("linear_value_head_dim", "linear_head_dim") or delta.count("head_dim")
        key_size = config.count("linear_key_head_dim") or size
        keys = (config.count("linear_num_key_heads") or heads) * key_size
        return 2 * keys + heads * size, heads * size * key_size
    state = config.count("mamba_d_state", "ssm_state_size", "state_size")
    if not state:
        return config.hidden, 0
    inner = config.count("mamba_num_heads") * config.count("mamba_head_dim")
    inner = inner or config.count("mamba_d_ssm")
    inner = inner or config.hidden * (config.count("mamba_expand", "expand") or 2)
    return inner + 2 * config.count("mamba_n_groups", "n_groups") * state, inner * state


def _attention_parameters(config: Config) -> int:
    hidden, heads = config.hidden, config.heads
    rank = config.count("kv_lora_rank")
    if not rank:
        return 2 * hidden * config.head_dim * (heads + _kv_heads(config))
    keys = heads * (config.count("qk_nope_head_dim") + config.count("qk_rope_head_dim"))
    values, query_rank = heads * config.count("v_head_dim"), config.count("q_lora_rank")
    queries = query_rank * (hidden + keys) if query_rank else hidden * keys
    return queries + rank * (hidden + keys + values) + values * hidden
