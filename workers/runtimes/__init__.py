"""How each program is started as an engine: one file for each row of `bus.runtimes.RUNTIMES`."""

from collections.abc import Callable
from importlib import import_module

from workers.runtimes.command import Command, Start

__all__ = ["Command", "Start", "command_for"]


def command_for(runtime: str, start: Start) -> Command:
    command: Callable[[Start], Command] = import_module(f"{__name__}.{runtime}").command
    return command(start)
