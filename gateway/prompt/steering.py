"""The request fields that steer an engine's internals. A destination must allow each by name."""

from gateway.prompt.fields import Fields, read

STEERING_FIELDS = frozenset(
    # Other tenants' cache, and their requests.
    {"conversation_params", "extra_key", "id_slot", "kv_hints"}
    | {"n_cache_reuse", "rid", "session_params", "verbose"}
    # Other hosts, and the ranks of this one.
    | {"bootstrap_host", "bootstrap_port", "bootstrap_room", "data_parallel_rank"}
    | {"disagg_local_prefill", "disagg_prefill_dp_rank", "disaggregated_params", "routed_dp_rank"}
    | {"ec_transfer_params", "kv_transfer_params", "migration_request", "preserve_cache"}
    | {"with_cache"}
    # Code, and the engine's own metrics.
    | {"chat_template", "custom_labels", "custom_logit_processor", "custom_params"}
    | {"logits_processors", "vllm_xargs"}
    # An adapter that no rule leads to, and a place in the engine's queue.
    | {"lora", "lora_path", "lora_request", "priority"}
    # Another prompt than the one that the gateway has read.
    | {"do_preprocess", "image_data", "input_ids", "prompt_embeds", "prompt_token_ids"}
)
# Clients send these defaults unasked.
_DEFAULTS = {"do_preprocess": b"true", "lora": b"[]", "priority": b"0", "verbose": b"false"}
# Engines pass template arguments on as keywords, where these replace the template or its input.
_TEMPLATE_OVERRIDES = ("chat_template", "conversation", "messages", "tools")


def steering_fields(fields: Fields) -> list[str]:
    """The steering fields that a request uses."""
    names = [
        name
        for name in STEERING_FIELDS.intersection(fields)
        if bytes(fields[name]) not in (b"null", _DEFAULTS.get(name))
    ]
    if "chat_template_kwargs" in fields:
        arguments: Fields = read(fields, "chat_template_kwargs", Fields) or {}
        if not arguments.keys().isdisjoint(_TEMPLATE_OVERRIDES):
            names.append("chat_template")
    return sorted(names)
