"""Llama 2 and 3. Every other family is a subclass that says how it differs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Generic, Literal

import torch

from ace_kernels import FULL, WINDOW, AttentionShape
from ace_kernels.interface import Attention, Matrix, Norm, Operations
from workers.engine.models.config import ModelConfig
from workers.engine.models.errors import unsupported
from workers.engine.models.experts import ExpertNames, read_experts
from workers.engine.models.layers import Decoder, Layer, Mixer, ResidualBlock
from workers.engine.models.rope import Rope, read_rope
from workers.engine.models.settings import Settings, invalid
from workers.engine.models.weights import Tensors, Weights

MAX_LAYERS = 1024
LARGEST_HEAD = 512
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu"}


class Llama(Generic[Matrix]):
    """The class methods read config.json. An instance reads the weights."""

    model_type = "llama"
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 2048}  # As transformers'.
    layer_types: ClassVar[dict[str, str]] = {}  # The component for each name in `layer_types`.
    activation: Literal["silu", "gelu"] = "silu"
    activation_key = "hidden_act"
    head_norms = False
    expert_names = ExpertNames()
    # The names of the decoder and of the head, in each kind of checkpoint.
    layouts: tuple[tuple[str, str], ...] = (("model", "lm_head"),)

    @classmethod
    def describe(cls, architecture: str, settings: Settings) -> ModelConfig:
        named = settings.values.get(cls.activation_key)
        if named and ACTIVATIONS.get(str(named)) != cls.activation:
            raise unsupported(f"The activation {named!r}", "a model with its family's own")
        max_positions, layers = settings.count("max_position_embeddings"), cls._layers(settings)
        full = _attention_shape(settings, layers.count(FULL))
        shapes = {FULL: full}
        if WINDOW in layers:
            window = settings.count("sliding_window")
            shapes[WINDOW] = replace(full, layers=layers.count(WINDOW), window=window)
        ropes = cls.ropes(settings, full.head_dim)
        return ModelConfig(
            architecture=architecture,
            vocab_size=settings.count("vocab_size"),
            max_model_len=max([max_positions, *(rope.reach for rope in ropes.values())]),
            hidden_size=settings.count("hidden_size"),
            intermediate_size=settings.count("intermediate_size"),
            layers=tuple(layers),
            shapes=shapes,
            ropes={component: rope for component, rope in ropes.items() if component in layers},
            norm_epsilon=settings.number("rms_norm_eps", 1e-6),
            tied_embeddings=settings.flag("tie_word_embeddings"),
            attention_scale=full.head_dim**-0.5,
        )

    @classmethod
    def component(cls, settings: Settings, index: int) -> str:
        """The cache component of a layer, where config.json does not list `layer_types`."""
        return FULL

    @classmethod
    def ropes(cls, settings: Settings, head_dim: int) -> Mapping[str, Rope]:
        return dict.fromkeys((FULL, WINDOW), read_rope(settings, head_dim))

    @classmethod
    def _layers(cls, settings: Settings) -> list[str]:
        count = settings.count("num_hidden_layers")
        if count > MAX_LAYERS:
            raise invalid(f"num_hidden_layers must be at most {MAX_LAYERS}, not {count}")
        if not cls.layer_types or not (named := settings.names("layer_types")):
            return [cls.component(settings, index) for index in range(count)]
        if len(named) != count or set(named) - set(cls.layer_types):
            raise invalid(f"layer_types must name {count} of: {', '.join(cls.layer_types)}")
        return [cls.layer_types[name] for name in named]

    @classmethod
    def has_own_head(cls, config: ModelConfig, tensors: Tensors) -> bool:
        """Whether a checkpoint holds both the embedding and a head that differs from it."""
        root, head = cls._layout(tensors)
        names = f"{root}.embed_tokens.weight", f"{head}.weight"
        if not all(name in tensors for name in names):
            return False
        size = config.vocab_size, config.hidden_size
        return not torch.equal(tensors.read(names[0], *size), tensors.read(names[1], *size))

    @classmethod
    def _layout(cls, tensors: Tensors) -> tuple[str, str]:
        found = (each for each in cls.layouts if f"{each[0]}.norm.weight" in tensors)
        return next(found, cls.layouts[0])

    def __init__(self, config: ModelConfig, weights: Weights[Matrix]) -> None:
        self.config = config
        self.weights = weights

    def forward_pass(self) -> Callable[[Operations[Any, Matrix]], Any]:
        return self.decoder().forward

    def decoder(self) -> Decoder[Matrix]:
        config, weights = self.config, self.weights
        root, head = self._layout(weights.tensors)
        table, size = f"{root}.embed_tokens", (config.vocab_size, config.hidden_size)
        if config.tied_embeddings and f"{table}.weight" not in weights.tensors:
            table = head  # Of two tied tensors, a checkpoint may keep either.
        embedding = weights.table(table, *size)
        final_norm = self.norm(f"{root}.norm")
        return Decoder(
            embedding=embedding,
            embedding_scale=config.embedding_scale,
            frequencies={
                component: weights.place(torch.tensor(rope.frequencies))
                for component, rope in config.ropes.items()
            },
            activation=self.activation,
            layers=[self.layer(f"{root}.layers.{n}", n) for n in range(len(config.layers))],
            final_norm=replace(final_norm, weight=final_norm.weight * config.logit_scale),
            head=embedding if config.tied_embeddings else weights.table(head, *size),
        )

    def layer(self, name: str, number: int) -> Layer[Matrix]:
        config, component = self.config, self.config.layers[number]
        mixer, into, back = self.mixer(name, component, config.layers[:number].count(component))
        mixing = ResidualBlock(self.norm(f"{name}.input_layernorm"), into, back)
        norm = self.norm(f"{name}.post_attention_layernorm")
        feed_forward = routed = None
        if experts := config.experts_in(number):
            routed = read_experts(self.weights, config, name, self.expert_names, norm)
            if experts.shared_size:
                feed_forward = self.shared_expert(name, norm, experts.shared_size)
        else:
            feed_forward = ResidualBlock(norm, *self.feed_forward(name, config.intermediate_size))
        return Layer(mixer, mixing, feed_forward, routed, number not in config.unrotated_layers)

    def mixer(self, layer: str, component: str, index: int) -> tuple[Mixer, Matrix, Matrix]:
        """The mixer, and the projections into and out of it. `index` counts in the component."""
        name, shape = f"{layer}.self_attn", self.config.attention(component)
        scale = self.config.attention_scale
        if rope := self.config.ropes.get(component):
            scale *= rope.magnitude**2
        norms = None
        if self.head_norms:
            size = shape.head_dim
            norms = self.norm(f"{name}.q_norm", size), self.norm(f"{name}.k_norm", size)
        q, kv = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        return (
            Attention(component, index, scale, norms),
            self.weights.matrix(self.config.hidden_size, self.qkv(name, q, kv)),
            self.output(f"{name}.o_proj", q),
        )

    def qkv(self, name: str, q: int, kv: int) -> dict[str, int]:
        """The tensors that hold queries, keys and values, in that order, each with its rows."""
        return {f"{name}.q_proj": q, f"{name}.k_proj": kv, f"{name}.v_proj": kv}

    def feed_forward(self, layer: str, inner: int) -> tuple[Matrix, Matrix]:
        return self.mlp(f"{layer}.mlp", inner)

    def shared_expert(self, layer: str, norm: Norm, inner: int) -> ResidualBlock[Matrix]:
        return ResidualBlock(norm, *self.feed_forward(layer, inner))

    def mlp(self, name: str, inner: int) -> tuple[Matrix, Matrix]:
        both = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        gate_up = self.weights.matrix(self.config.hidden_size, both, gated=True)
        return gate_up, self.output(f"{name}.down_proj", inner)

    def output(self, name: str, inputs: int) -> Matrix:
        """A projection back into the residual stream."""
        outputs = {name: self.config.hidden_size}
        return self.weights.matrix(inputs, outputs, scale=self.config.residual_scale)

    def norm(self, name: str, size: int | None = None) -> Norm:
        weight = self.weights.vector(f"{name}.weight", size or self.config.hidden_size)
        return Norm(weight + self.config.norm_offset, self.config.norm_epsilon)


def _attention_shape(settings: Settings, layers: int) -> AttentionShape:
    heads = settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", heads)
    head_dim = settings.count("head_dim", settings.count("hidden_size") // heads)
    if heads % kv_heads:
        raise invalid(f"{heads} attention heads cannot share {kv_heads} KV heads evenly")
    if head_dim % 2 or head_dim > LARGEST_HEAD:
        raise invalid(f"attention needs an even head size up to {LARGEST_HEAD}, not {head_dim}")
    return AttentionShape(layers, heads, kv_heads, head_dim)
