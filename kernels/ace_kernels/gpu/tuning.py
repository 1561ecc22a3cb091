"""What the Triton back end may do without. The start-up trial turns on what works on a card."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Prefill:
    """A way to attend to long chunks. All but `paged` first gather a chunk's keys and values."""

    kernel: Literal["paged", "gathered", "flash", "cudnn"] = "paged"
    # For our own kernels: the tokens in a block, if not the usual, and the blocks in flight.
    tokens: int | None = None
    stages: int = 3

    def __str__(self) -> str:
        if self.kernel in ("flash", "cudnn"):
            return f"torch's {self.kernel}"
        return f"{self.kernel} {self.tokens}x{self.stages}" if self.tokens else self.kernel


@dataclass(frozen=True, slots=True)
class Tuning:
    prefill: Prefill = Prefill()
    shared_prefixes: bool = True  # Decodes read a prefix that they share once.
    widened_multiplies: bool = True  # A long prefill widens quantized weights for cuBLAS.
    fp8_conversions: bool = False  # The card widens FP8 itself, which needs sm_89.
    scaled_multiplies: bool = False  # FP8 weights meet FP8 inputs, which needs sm_89.


PLAINEST = Tuning(shared_prefixes=False, widened_multiplies=False)
