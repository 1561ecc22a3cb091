"""What the Triton back end may do without. The start-up trial turns on what works on a card."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Tuning:
    widened_multiplies: bool = True  # A long prefill widens quantized weights for cuBLAS.
    fp8_conversions: bool = False  # The card widens FP8 itself, which needs sm_89.
    scaled_multiplies: bool = False  # FP8 weights meet FP8 inputs, which needs sm_89.
