"""Tell the worker how the engine is doing, one line of JSON at a time."""

import os
import sys
from contextlib import suppress
from typing import Any

import msgspec

from bus.presence import EngineState, EngineStatus


class StatusLine:
    """Writes status to standard output, and redirects all other output to standard error."""

    def __init__(self) -> None:
        self._status = EngineStatus()
        self._output = os.dup(sys.stdout.fileno())
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def report(
        self, state: EngineState, detail: str = "", progress: float | None = None, **lasting: Any
    ) -> None:
        """The fields in `lasting` are repeated in every later line."""
        self._status = msgspec.structs.replace(
            self._status, state=state, detail=" ".join(detail.split()), progress=progress, **lasting
        )
        with suppress(BrokenPipeError):  # the worker is gone; running requests may still finish
            os.write(self._output, msgspec.json.encode(self._status) + b"\n")
