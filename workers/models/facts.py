"""Reads the facts of a model, and of its adapters and its draft model."""

import time
from functools import lru_cache
from typing import Any

from msgspec import structs

from bus.catalog import Task
from bus.model_facts import ModelFacts, ModelQuery
from bus.runtimes import is_path
from workers.models import gguf
from workers.models.ace_support import ace_problem
from workers.models.config import Config, as_word
from workers.models.files import ModelFiles, UnreadableModel, find_files
from workers.models.layers import attention_layers, parameters, state_layers
from workers.models.parsers import choose_parsers

_HUB_REUSE_SECONDS = 300  # a form asks again after each edit
_GENERATIVE = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
_RANK_POOLING = 4  # in a GGUF's `pooling_type`
_POSITIONS = ("max_position_embeddings", "n_positions", "seq_length", "model_max_length")


def read_facts(query: ModelQuery, token: str | None = None) -> ModelFacts:
    """Blocks on the disk and the hub. Raises UnreadableModel."""
    facts = _model(query.model, query.chat_template, token)
    adapters = [_adapter(source, token) for source in query.adapters]
    draft = _model(query.draft_model, "", token).weight_bytes if query.draft_model else 0
    return structs.replace(
        facts,
        lora_rank=max((rank for rank, _ in adapters), default=0),
        companion_bytes=draft + sum(size for _, size in adapters),
    )


def _model(model: str, template: str, token: str | None) -> ModelFacts:
    if is_path(model):
        return _describe(model, template, token)
    return _recently_described(model, template, token, int(time.time() // _HUB_REUSE_SECONDS))


@lru_cache(maxsize=64)
def _recently_described(model: str, template: str, token: str | None, period: int) -> ModelFacts:
    return _describe(model, template, token)


def _describe(model: str, template: str, token: str | None) -> ModelFacts:
    files = find_files(model, token)
    ggufs = [name for name in files.sizes if name.lower().endswith(".gguf")]
    names_gguf = model.lower().endswith(".gguf") or (":" in model and not is_path(model))
    if names_gguf or (ggufs and not is_path(model) and not files.weight_bytes()):
        return _of_gguf(files, model, template)
    if files.sizes.keys() & {"config.json", "params.json"}:
        return _of_checkpoint(files, template)
    if "adapter_config.json" in files.sizes:
        raise UnreadableModel(
            f"{model} is a LoRA adapter. Deploy its base model, with this in `lora_adapters`."
        )
    if ggufs:
        raise UnreadableModel(f"{model} is a folder of GGUF files. Give one, such as {ggufs[0]}.")
    raise UnreadableModel(f"{model} has no config.json, so it is not a Hugging Face model.")


def _of_checkpoint(files: ModelFiles, template: str) -> ModelFacts:
    whole = Config(files.json("config.json") or _mistral_config(files.json("params.json")))
    config, tokenizer = whole.of_language_model(), Config(files.json("tokenizer_config.json"))
    template = template or _template(files, tokenizer)
    task = _task(whole.architecture, files, template)
    quantization = config.section("quantization_config")
    dtype = config.text("dtype", "torch_dtype")
    # A config that names no dtype is either older than 16-bit checkpoints, or has no weights.
    is_old = not dtype and task != "generate" and not quantization.values
    stored_bytes = 4 if dtype == "float32" or is_old else 2
    weight_bytes = files.weight_bytes() or _estimated_bytes(config, stored_bytes)
    if not weight_bytes:
        raise UnreadableModel(f"{files.model} has no weights, and its config gives no sizes.")
    window = config.count(*_POSITIONS)
    if task in ("embed", "rerank"):
        window = min(filter(None, (window, tokenizer.count("model_max_length"))), default=0)
    return structs.replace(
        _of_config(config, whole.text("model_type"), template, task),
        architecture=whole.architecture,
        max_model_len=window,
        weight_bytes=weight_bytes,
        has_weights=bool(files.weight_bytes()),
        stored_bytes=stored_bytes,
        quantized=quantization.word("quant_method"),
        has_fp8_kv=quantization.section("kv_cache_scheme").count("num_bits") == 8,
        reads_media=bool(whole.section("vision_config", "audio_config").values),
        has_own_code="auto_map" in whole.values,
        ace_problem=ace_problem(whole, files.sizes),
    )


def _of_gguf(files: ModelFiles, model: str, template: str) -> ModelFacts:
    shards = gguf.choose_shards(files, model)
    header = gguf.read_header(files, shards[0])
    pooling = header.setting("pooling_type")
    task: Task = "embed" if pooling or header.setting("attention.causal") is False else "generate"
    if pooling == _RANK_POOLING or header.tensors & {"cls.weight", "cls.output.weight"}:
        task = "rerank"
    config = Config(header.as_config()).of_language_model()
    template = template or str(header.values.get("tokenizer.chat_template", ""))
    return structs.replace(
        _of_config(config, header.architecture, template, task),
        architecture=as_word(header.architecture),
        is_gguf=True,
        has_token_types=header.values.get("tokenizer.ggml.token_type_count") == 2,
        max_model_len=config.count(*_POSITIONS),
        weight_bytes=sum(files.sizes[name] for name in shards),
        quantized="gguf",
    )


def _of_config(config: Config, model_type: str, template: str, task: Task | None) -> ModelFacts:
    is_pooled = task in ("embed", "rerank")
    is_encoder = is_pooled and not config.count("num_key_value_heads")
    tool, reasoning = (None, None) if is_pooled else choose_parsers(model_type, template)
    return ModelFacts(
        task=task,
        vocabulary_values=config.vocabulary_values,
        attention=() if is_encoder else attention_layers(config),
        state=state_layers(config),
        heads=config.heads,
        experts=config.experts,
        has_draft_layers=bool(config.count("num_nextn_predict_layers", "mtp_num_hidden_layers")),
        has_template=bool(template),
        template_has_tools="tools" in template,
        tool_parser=tool,
        reasoning_parser=reasoning,
    )


def _mistral_config(params: dict[str, Any]) -> dict[str, Any]:
    """Mistral's own format, which vLLM also loads."""
    names = {"dim": "hidden_size", "n_heads": "num_attention_heads"}
    names |= {"n_layers": "num_hidden_layers", "n_kv_heads": "num_key_value_heads"}
    renamed = {names.get(name, name): value for name, value in params.items()}
    return renamed and renamed | {"model_type": "mistral", "dtype": "bfloat16"}


def _template(files: ModelFiles, tokenizer: Config) -> str:
    """The model's chat template. Where it has several by name, all of them as one text."""
    named = [
        each.get("template") for each in tokenizer.items("chat_template") if type(each) is dict
    ]
    return (
        files.text("chat_template.jinja")
        or tokenizer.text("chat_template")
        or "".join(map(str, named))
        or Config(files.json("chat_template.json")).text("chat_template")
    )


def _task(architecture: str, files: ModelFiles, template: str) -> Task | None:
    is_generative = architecture.endswith(_GENERATIVE)
    # Qwen's rerankers are language models that answer yes or no; only their name tells.
    is_qwen_reranker = architecture == "Qwen3ForCausalLM" and "reranker" in files.model.lower()
    if architecture.endswith("ForSequenceClassification") or is_qwen_reranker:
        return "rerank"
    if "modules.json" in files.sizes:  # of sentence-transformers
        return "embed"
    if is_generative or template:
        return "generate"
    return "embed" if architecture.endswith(("Model", "ForMaskedLM")) else None


def _estimated_bytes(config: Config, stored_bytes: int) -> int:
    quantization = config.section("quantization_config")
    method = quantization.text("quant_method")
    groups = quantization.section("config_groups").section("group_0").section("weights")
    bits = quantization.count("bits") or groups.count("num_bits") or (4 if "4" in method else 8)
    matrices = parameters(config) - config.vocabulary_values
    size = (bits + 0.25) / 8 if method else stored_bytes  # with the scales
    return int(matrices * size) + config.vocabulary_values * stored_bytes


def _adapter(source: str, token: str | None) -> tuple[int, int]:
    """Its rank, and the size of its weights."""
    files = find_files(source, token)
    config = Config(files.json("adapter_config.json"))
    if not config.count("r"):
        raise UnreadableModel(f"{source} is not a LoRA adapter: it needs an adapter_config.json.")
    ranks = config.section("rank_pattern")
    return max(config.count("r"), *map(ranks.count, ranks.values), 0), files.weight_bytes()
