"""Run GPU code that may crash or hang in a child process.

An illegal memory access ends a process's use of CUDA, and a compiler's fault can abort it.
"""

import multiprocessing
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Self, TypeVar

Result = TypeVar("Result")


class CallError(Exception):
    """A call raised, ran out of time or ended its process. The message says which."""


class Isolated:
    """Makes calls one at a time in a child process, which is replaced after each failure."""

    def __init__(self) -> None:
        self._child: tuple[BaseProcess, Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, function: Callable[[], Result], seconds: float) -> Result:
        """`function` and its result are pickled."""
        process, pipe = self._child = self._child or _start()
        try:
            pipe.send(function)
            outcome = pipe.recv() if pipe.poll(seconds) else CallError(f"took over {seconds:.0f} s")
        except (EOFError, OSError):
            process.join(5)
            outcome = CallError(f"ended its process, with status {process.exitcode}")
        if isinstance(outcome, CallError):
            self.close()
            raise outcome
        result: Result = outcome
        return result

    def close(self) -> None:
        if self._child:
            (process, pipe), self._child = self._child, None
            pipe.close()
            process.kill()
            process.join()


def _start() -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe: Connection) -> None:
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):  # The parent has gone.
        while True:
            function = pipe.recv()
            try:
                pipe.send(function())
            except Exception as error:
                traceback.print_exc()
                pipe.send(CallError(f"raised {error!r:.300}"))
