"""Read what a model's folder says about text: tokenizer, chat template, how a reply ends."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from jinja2 import TemplateSyntaxError
from msgspec import Meta, Struct
from tokenizers import Tokenizer

from bus.encoding import decoded
from workers.engine.errors import StartupError
from workers.engine.text.escaping import add_unescaping
from workers.engine.text.template import ChatTemplate

TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}

_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]


class GenerationDefaults(Struct, kw_only=True):
    """The settings that a model may give in generation_config.json, and a request override."""

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None


@dataclass(frozen=True, slots=True)
class Vocabulary:
    tokenizer: Tokenizer
    template: ChatTemplate
    special_tokens: dict[str, str]  # as templates name them: bos_token, eos_token…
    end_tokens: frozenset[int]
    defaults: GenerationDefaults
    max_new_tokens: int | None

    def added(self, texts: Collection[str]) -> dict[int, str]:
        """Those of the texts that the tokenizer has as added tokens, by id."""
        tokens = self.tokenizer.get_added_tokens_decoder().items()
        return {number: token.content for number, token in tokens if token.content in texts}


def read_vocabulary(folder: Path) -> Vocabulary:
    tokenizer = _read_tokenizer(folder / "tokenizer.json")
    add_unescaping(tokenizer)
    settings = _read_json(folder / "tokenizer_config.json")
    generation = _read_json(folder / "generation_config.json")
    special = _special_tokens(_read_json(folder / "special_tokens_map.json"))
    special |= _special_tokens(settings)
    try:
        template = _read_template(folder, settings, special)
    except (TemplateSyntaxError, UnicodeDecodeError) as error:
        raise StartupError(f"The chat template in {folder} is broken ({error}); fix it.") from error

    ends = {tokenizer.token_to_id(special.get("eos_token", ""))}
    model = _read_json(folder / "config.json")
    for config in (generation, model, model.get("text_config") or {}):
        named = config.get("eos_token_id")
        ends.update(named if isinstance(named, list) else [named])
    end_tokens = frozenset(token for token in ends if token is not None)
    return Vocabulary(tokenizer, template, special, end_tokens, *_defaults(generation, folder))


def _defaults(generation: dict[str, Any], folder: Path) -> tuple[GenerationDefaults, int | None]:
    if generation.get("do_sample") is False:
        generation = generation | {"temperature": 0}
    try:
        most = msgspec.convert(generation.get("max_new_tokens"), Annotated[int, Meta(ge=1)] | None)
        return msgspec.convert(generation, GenerationDefaults), most
    except msgspec.ValidationError as error:
        path = folder / "generation_config.json"
        raise StartupError(f"{path} has a bad setting ({error}); correct it.") from error


def _read_tokenizer(path: Path) -> Tokenizer:
    if not path.exists():
        raise StartupError(f"{path.parent} has no tokenizer.json; use a model that ships one.")
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(decoded(path.read_bytes()))
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"{path} cannot be read ({error}); repair or replace it.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"{path} cannot be read ({error}); repair or replace it.") from error


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}


def _read_template(folder: Path, settings: dict[str, Any], special: dict[str, str]) -> ChatTemplate:
    """As in transformers, template files take priority over those in tokenizer_config.json."""
    paths = {name: folder / file for name, file in TEMPLATE_FILES.items()}
    sources = {name: decoded(path.read_bytes()) for name, path in paths.items() if path.exists()}
    match sources or settings.get("chat_template"):
        case str(source) if source:
            sources = {"default": source}
        case list(named):
            sources = {each["name"]: each["template"] for each in named}
        case dict(named):
            sources = named
    if "default" not in sources:
        raise StartupError(
            "This model has no chat template; use its instruction-tuned variant, or put a "
            "chat_template.jinja in its folder."
        )
    return ChatTemplate(sources["default"], special, sources.get("tool_use"))
