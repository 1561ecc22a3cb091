"""Read DeepSeek V4's config.json, in DeepSeek's spelling or in transformers'."""

from dataclasses import dataclass
from typing import ClassVar

from ace_kernels import FULL, WINDOW, AttentionShape, DType
from ace_kernels.interface import COMPRESSED_OPERATIONS
from ace_kernels.quantization import KVDType, Quantization
from ace_kernels.shapes import LatentShape, Shape, compressed
from workers.engine.models.config import ModelConfig
from workers.engine.models.errors import unsupported
from workers.engine.models.rope import Rope, read_rope
from workers.engine.models.settings import Settings, invalid

SLIDING, SPARSE, HEAVY = (
    "sliding_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)
RATIOS = {SLIDING: 0, SPARSE: 4, HEAVY: 128}
MAX_RATIO = 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class DeepSeekConfig(ModelConfig):
    """`layers` holds the kinds above. Every layer uses the window, and most a compressed pool."""

    settings: Settings
    rates: dict[str, int]  # The ratio of each kind
    hashed_layers: frozenset[int]  # These route by token id.

    rare_operations: ClassVar[frozenset[str]] = COMPRESSED_OPERATIONS

    def safe_dtype(self, dtype: DType, device: str | None) -> DType:
        if dtype not in ("auto", "float32"):
            raise unsupported(f"DeepSeek V4 in {dtype}", "the dtype auto")
        return "float32"

    def matrix_format(self, quantization: Quantization) -> Quantization:
        if self.fp8 or quantization != "none":
            raise unsupported("A quantized DeepSeek V4", "a small one that is not quantized")
        return "none"

    def weight_bytes(
        self,
        dtype: DType,
        quantization: Quantization = "none",
        device: str | None = None,
        kv_dtype: KVDType = "auto",
    ) -> int:
        """It leaves out the compressors and indexers, which are small beside the experts."""
        self.matrix_format(quantization)
        if kv_dtype != "auto":
            raise unsupported("DeepSeek V4 with FP8 KV", "the KV dtype auto")
        count, heads = self.settings.count, self.attention()
        experts = 3 * self.intermediate_size * (count("n_routed_experts") + 1)
        ranks = count("q_lora_rank") + count("o_lora_rank")
        rows = experts + count("q_lora_rank") + count("o_groups") * count("o_lora_rank")
        layer = rows * self.hidden_size + ranks * heads.heads * heads.head_dim
        return 4 * (len(self.layers) * layer + 2 * self.vocab_size * self.hidden_size)


def describe_deepseek(architecture: str, settings: Settings, layers: int) -> DeepSeekConfig:
    if settings.text("scoring_func") != "sqrtsoftplus":
        raise unsupported("That scoring_func", "a model with sqrtsoftplus")
    rates = settings.section("compress_rates")
    ratios = {SLIDING: 0} | {kind: rates.count(kind, RATIOS[kind], 2) for kind in (SPARSE, HEAVY)}
    heads, head_dim = settings.count("num_attention_heads"), settings.count("head_dim")
    if max(ratios.values()) > MAX_RATIO or heads * head_dim % settings.count("o_groups"):
        raise invalid(f"compress_rates must be up to {MAX_RATIO}, and o_groups divide the heads")
    kinds, routers = _kinds(settings, layers), settings.names("mlp_layer_types")
    hashed = [n for n, router in enumerate(routers) if router == "hash_moe"]
    return DeepSeekConfig(
        architecture=architecture,
        vocab_size=settings.count("vocab_size"),
        max_model_len=settings.count("max_position_embeddings"),
        hidden_size=settings.count("hidden_size"),
        intermediate_size=settings.count("moe_intermediate_size"),
        layers=kinds,
        shapes={FULL: AttentionShape(0, heads, 1, head_dim)} | _shapes(settings, kinds, ratios),
        ropes=_ropes(settings, head_dim),
        norm_epsilon=settings.number("rms_norm_eps", 1e-6),
        tied_embeddings=settings.flag("tie_word_embeddings"),
        attention_scale=head_dim**-0.5,
        settings=settings,
        rates=ratios,
        hashed_layers=frozenset(
            hashed if routers else range(settings.count("num_hash_layers", 3, least=0))
        ),
    )


def _kinds(settings: Settings, layers: int) -> tuple[str, ...]:
    by_ratio = {str(ratio): kind for kind, ratio in RATIOS.items()}
    listed = [by_ratio.get(ratio, ratio) for ratio in settings.names("compress_ratios")]
    kinds = (settings.names("layer_types") or listed)[:layers]
    if len(kinds) < layers or set(kinds) - set(RATIOS):
        raise invalid(f"layer_types must name {layers} of: {', '.join(RATIOS)}")
    return tuple(kinds)


def _shapes(settings: Settings, kinds: tuple[str, ...], ratios: dict[str, int]) -> dict[str, Shape]:
    head_dim, window = settings.count("head_dim"), settings.count("sliding_window")
    recent = [(f"keys {n}", head_dim) for n in range(len(kinds))]
    by_ratio: dict[int, list[tuple[str, int]]] = {}
    for n, kind in enumerate(kinds):
        if kind == SLIDING:
            continue
        parts, groups = [(f"compressor {n}", head_dim)], 1
        if kind == SPARSE:
            parts, groups = [*parts, (f"indexer {n}", settings.count("index_head_dim"))], 2
        by_ratio.setdefault(ratios[kind], []).extend(parts)
        recent += [(name, 2 * groups * width) for name, width in parts]  # Values, and gates.
        window = max(window, groups * ratios[kind])
    shapes = {compressed(r): LatentShape(tuple(parts), r) for r, parts in by_ratio.items()}
    return {WINDOW: LatentShape(tuple(recent), window=window), **shapes}


def _ropes(settings: Settings, head_dim: int) -> dict[str, Rope]:
    """By kind. Only layers that compress stretch their RoPE, and they keep its magnitude."""
    share = settings.number("partial_rotary_factor", settings.count("qk_rope_head_dim") / head_dim)
    rotated = int(head_dim * share)
    if rotated % 2 or not 0 < rotated <= min(head_dim, settings.count("index_head_dim")):
        raise invalid(f"RoPE needs an even part of each head, not {rotated}")
    nested = settings.section("rope_parameters")
    main = {"rope_theta": settings.number("rope_theta", 1e4)} | nested.section("main").values
    stretched = settings.section("rope_scaling").values | nested.section("compress").values
    stretched = {"rope_theta": settings.number("compress_rope_theta", 1.6e5)} | stretched

    def read(values: dict[str, object]) -> Rope:
        scaling = {"rope_scaling": values | {"partial_rotary_factor": 1}}
        return read_rope(Settings(settings.values | scaling), rotated)

    return {SLIDING: read(main)} | dict.fromkeys((SPARSE, HEAVY), read(stretched))
