"""What a worker reads from a model's small files, and how control asks for it."""

from typing import Self

from msgspec import Struct

from bus.catalog import ProgramOptions, Task


class AttentionLayers(Struct, frozen=True, kw_only=True):
    """Layers that cache alike."""

    count: int = 1
    kv_heads: int  # 1 for latent attention, whose cache every GPU holds whole
    head_values: int  # that one head caches for one token: its key and its value
    sliding_window: int = 0  # 0: the layer attends to every token


class StateLayers(Struct, frozen=True, kw_only=True):
    """Mamba, linear attention or short convolutions: one state for a sequence of any length."""

    count: int
    conv_values: int  # of each layer
    recurrent_values: int
    is_float32: bool = False  # the config asks for a recurrent state in 32 bits


class ModelFacts(Struct, frozen=True, kw_only=True):
    architecture: str = ""
    is_gguf: bool = False
    task: Task | None = None  # None: its files do not say
    max_model_len: int = 0  # 0: its files do not say
    weight_bytes: int = 0  # as stored
    has_weights: bool = True  # False: `weight_bytes` is an estimate from the config
    stored_bytes: int = 2  # of each weight that is not quantized
    quantized: str = ""  # the checkpoint's method
    vocabulary_values: int = 0  # in the embedding and the head, which quantization leaves alone
    attention: tuple[AttentionLayers, ...] = ()
    state: StateLayers | None = None
    heads: int = 0
    experts: int = 0
    has_fp8_kv: bool = False  # the checkpoint asks for an FP8 cache
    has_draft_layers: bool = False  # for multi-token prediction
    reads_media: bool = False
    has_token_types: bool = False  # a GGUF that tells the two texts of a pair apart by them
    has_own_code: bool = False
    has_template: bool = False
    template_has_tools: bool = False
    tool_parser: str | None = None  # as vLLM names it
    reasoning_parser: str | None = None
    ace_problem: str = ""  # why the ACE engine does not serve it
    lora_rank: int = 0  # the largest among the deployment's adapters
    companion_bytes: int = 0  # the weights of its adapters and its draft model


class ModelQuery(Struct, frozen=True, kw_only=True):
    """Asks workers to read a model. Each answers in `bus.topics.MODEL_REPORTS`."""

    id: str = ""
    workers: tuple[str, ...] = ()
    model: str
    chat_template: str = ""  # in place of the model's own
    adapters: tuple[str, ...] = ()
    draft_model: str = ""
    encrypted_env: str = ""  # may hold the token for a gated model

    @classmethod
    def of(cls, model: str, options: ProgramOptions, encrypted_env: str) -> Self:
        return cls(
            model=model,
            chat_template=options.chat_template or "",
            adapters=tuple(options.lora_adapters.values()),
            draft_model=options.draft_model or "",
            encrypted_env=encrypted_env,
        )

    def report_name(self, worker: str) -> str:
        return f"{self.id}:{worker}"


class ModelReport(Struct, frozen=True):
    facts: ModelFacts | None = None
    problem: str = ""  # why there are none, with the way out
