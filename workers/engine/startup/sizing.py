"""Decide how many slots each component has in each tier."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field

from ace_kernels import FULL, PAGE_TOKENS, STATE, WINDOW
from bus.catalog import EngineOptions
from workers.engine.cache.config import window_span
from workers.engine.errors import StartupError

CPU_FRACTION, GPU_FRACTION = 0.5, 0.9  # of the memory that the weights leave
CPU_DEFAULT_TOKENS = 65_536
SMALLEST_DEFAULT_TOKENS = 2_048
MAX_TOKENS = 1 << 30  # slots are numbered in 32 bits
CPU_WORKING_BYTES, GPU_WORKING_BYTES = 256 << 20, 2 << 30  # activations, logits and graphs

MIN_WINDOW_SPANS = 4  # so that a long prompt fits beside its leased window and the pins
TOKENS_PER_CHECKPOINT = 512
MIN_CHECKPOINTS = 32
SPARE_GROUPS = 256  # a running request may end a group of its own with a single token


@dataclass(frozen=True, slots=True)
class Footprint:
    weight_bytes: int
    slot_bytes: Mapping[str, int]
    window: int | None = None
    step_tokens: int = 256
    working_bytes: int = CPU_WORKING_BYTES
    ratios: Mapping[str, int] = field(default_factory=dict)  # by compressed component

    def slots(self, tokens: int) -> dict[str, int]:
        """The pools of a tier that holds so many tokens; none, for less than a page."""
        tokens = _whole_pages(tokens)
        if tokens <= 0:
            return {}
        slots = {FULL: tokens}
        if self.window:
            least = MIN_WINDOW_SPANS * window_span(self.window, self.step_tokens)
            share = tokens // 2 if self.slot_bytes[FULL] or self.ratios else tokens
            slots[WINDOW] = min(tokens, _whole_pages(max(share, least)))
        if STATE in self.slot_bytes:
            slots[STATE] = max(MIN_CHECKPOINTS, tokens // TOKENS_PER_CHECKPOINT)
        return slots | {name: tokens // ratio + SPARE_GROUPS for name, ratio in self.ratios.items()}

    def pool_bytes(self, tokens: int) -> int:
        return sum(count * self.slot_bytes[name] for name, count in self.slots(tokens).items())

    def total_bytes(self, tokens: int) -> int:
        return self.weight_bytes + self.working_bytes + self.pool_bytes(tokens)

    def tokens_within(self, room: int) -> int:
        sizes = range(PAGE_TOKENS, MAX_TOKENS + 1, PAGE_TOKENS)
        return bisect_right(sizes, room, key=self.pool_bytes) * PAGE_TOKENS


def pool_tokens(
    model: Footprint, options: EngineOptions, available: int, neighbours: int, *, on_cpu: bool
) -> int:
    """The size that was asked for if it fits, or else a fraction of what is free."""
    fixed, tokens = model.total_bytes(0), options.kv_tokens
    if tokens is None:
        fraction = options.kv_fraction or (CPU_FRACTION if on_cpu else GPU_FRACTION)
        tokens = model.tokens_within(int((available // neighbours - fixed) * fraction))
        if on_cpu and not options.kv_fraction:
            tokens = min(tokens, CPU_DEFAULT_TOKENS)
        tokens = max(tokens, SMALLEST_DEFAULT_TOKENS)
    if tokens < PAGE_TOKENS:
        raise StartupError(f"--kv-tokens must be at least {PAGE_TOKENS}, not {tokens}.")
    fits = model.tokens_within(available - fixed)
    if _whole_pages(tokens) <= fits:
        return tokens
    way_out = f"lower --kv-tokens to {fits} or less" if fits >= 256 else "choose a smaller --model"
    raise StartupError(
        f"Not enough memory: the model needs {fixed >> 20:,} MB and a KV pool of {tokens:,} tokens "
        f"{model.pool_bytes(tokens) >> 20:,} MB, but {available >> 20:,} MB is available; "
        f"{way_out}."
    )


def check_host_tier(model: Footprint, tokens: int, available: int) -> None:
    fits = model.tokens_within(available)
    if _whole_pages(tokens) > fits:
        raise StartupError(
            f"Not enough memory: a host tier of {tokens:,} tokens needs "
            f"{model.pool_bytes(tokens) >> 20:,} MB, but {available >> 20:,} MB is left; "
            f"lower --host-kv-tokens to {fits} or less."
        )


def _whole_pages(tokens: int) -> int:
    return tokens - tokens % PAGE_TOKENS
