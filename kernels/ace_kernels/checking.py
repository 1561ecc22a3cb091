"""How far a back end may stray from the reference, and what to say when it fails."""

import logging
from collections.abc import Callable
from typing import Any

from ace_kernels.interface import Backend

# Runs a back end, and gives its relative error against the reference.
SelfCheck = Callable[[Backend[Any, Any]], float]

# Several times the rounding error of each format, and far below that of a wrong kernel.
TOLERANCES = {"float32": 1e-3, "fixed point": 2e-2, "float16": 2e-2, "bfloat16": 1e-1}
# A small difference can send a number to another FP8 value, which is a tenth away.
TOLERANCES |= {"fp8 KV": 0.3, "fp8 inputs": 0.5}

log = logging.getLogger(__name__)


def problem_with(
    make: Callable[[], Backend[Any, Any]], self_check: SelfCheck | None, tolerance: float
) -> str:
    """What is wrong with some kernels, as the end of a sentence. It is empty if nothing is."""
    try:
        backend = make()
        if self_check is None or self_check(backend) <= tolerance:
            return ""
    except Exception as error:  # An operation is missing, or one of Triton's stages failed.
        log.warning("A back end failed its self-check", exc_info=True)
        return f"failed with {error!r:.200}"
    return "disagree with the reference"
