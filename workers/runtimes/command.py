"""The input and the result of each external runtime's `command` function."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from bus.catalog import ProgramOptions


@dataclass(frozen=True, kw_only=True)
class ServerArgs:
    model: str  # an absolute path or a hub id
    options: ProgramOptions
    host: str
    port: int
    on_cpu: bool
    threads: int
    api_key: str  # never for the command line, which every user of the machine can read


@dataclass(frozen=True)
class Command:
    """A command line. It runs without a shell, in a temporary folder that holds `files`."""

    arguments: list[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, str] = field(default_factory=dict)  # variables, if the worker has none
    files: Mapping[str, str] = field(default_factory=dict)


def flags(values: Mapping[str, object]) -> list[str]:
    """Builds arguments from flags and values. True is a bare flag; None and False are omitted."""
    arguments = []
    for flag, value in values.items():
        if value is True:
            arguments.append(flag)
        elif value is not None and value is not False:
            arguments += [flag, str(value)]
    return arguments
