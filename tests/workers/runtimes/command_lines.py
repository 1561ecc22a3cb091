"""A runtime's command line for some options, without starting anything."""

from bus.catalog import ProgramOptions
from bus.model_facts import AttentionLayers, ModelFacts
from workers.runtimes.command import ServerArgs
from workers.runtimes.external import COMMANDS

LLAMA_8B = ModelFacts(attention=(AttentionLayers(count=32, kv_heads=8, head_values=256),))


def command(runtime, facts=LLAMA_8B, media_urls="none", **options):
    where = {"host": "127.0.0.1", "port": 1, "on_cpu": False, "threads": 1, "api_key": "k"}
    given = {"options": ProgramOptions(**options), "facts": facts, "media_urls": media_urls}
    return COMMANDS[runtime](ServerArgs(model="m", **given, **where))


def value_of(flag, arguments):
    return arguments[arguments.index(flag) + 1] if flag in arguments else None
