"""Finds the conversations that a WORKLOAD names: a file, standard input or a built-in one."""

from pathlib import Path

import click

from replay.generated import GENERATORS, generate
from replay.workload import Conversation, parse_conversations


def read_workload(name: str, seed: int = 0) -> list[Conversation]:
    from gateway.simulator.json_lines import numbered_lines

    if name in GENERATORS and not Path(name).is_file():
        return generate(name, seed)
    try:
        with click.open_file(name, "rb") as file:
            return parse_conversations(numbered_lines(file))
    except OSError as error:
        problem = f"{error.strerror}. Give a file, or one of: {', '.join(GENERATORS)}."
    except ValueError as error:
        problem = str(error)
    raise click.ClickException(f"{name}: {problem}")
