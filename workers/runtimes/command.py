"""The input and the result of each external runtime's `command` function."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from bus.cache_bytes import CacheSize
from bus.catalog import MediaUrls, ProgramOptions
from bus.model_facts import ModelFacts
from bus.runtimes import NO_PARSER

TEMPLATE_FILE = "chat_template.jinja"
# vLLM and SGLang take an empty list of media hosts to mean any. This name can never be a host.
NO_MEDIA_HOST = "none.invalid"


@dataclass(frozen=True, kw_only=True)
class ServerArgs:
    model: str  # an absolute path or a hub id
    options: ProgramOptions
    host: str
    port: int
    on_cpu: bool
    threads: int
    api_key: str  # never for the command line, which every user of the machine can read
    facts: ModelFacts = field(default_factory=ModelFacts)  # empty if the model could not be read
    media_urls: MediaUrls = "none"

    @property
    def is_pooled(self) -> bool:
        return self.options.task in ("embed", "rerank")

    @property
    def speculates(self) -> bool:
        options = self.options
        return bool(options.draft_model if options.speculation is None else options.speculation)

    @property
    def template_files(self) -> dict[str, str]:
        """A template goes in a file of ours: as a flag's value it could name any other file."""
        return {TEMPLATE_FILE: self.options.chat_template} if self.options.chat_template else {}

    def cache_size(self, runtime: str) -> CacheSize:
        return CacheSize(runtime, self.facts, self.options, self.on_cpu)


@dataclass(frozen=True)
class Command:
    """A command line. It runs without a shell, in a temporary folder that holds `files`."""

    arguments: list[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, str] = field(default_factory=dict)  # variables, if the worker has none
    files: Mapping[str, str] = field(default_factory=dict)
    ready_path: str = "/health"


def flags(values: Mapping[str, object]) -> list[str]:
    """Builds arguments from flags and values. True is a bare flag; None and False are omitted."""
    arguments = []
    for flag, value in values.items():
        if value is True:
            arguments.append(flag)
        elif isinstance(value, list):
            arguments += [flag, *value]
        elif value is not None and value is not False:
            arguments += [flag, str(value)]
    return arguments


def parser(name: str | None) -> str | None:
    return None if name == NO_PARSER else name
