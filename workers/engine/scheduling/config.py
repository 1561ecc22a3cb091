"""How much an engine takes on at once, and how a step's prefill is shared out."""

import sys
from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

from bus.cache import Flow
from workers.engine.scheduling.shares import Group, groups_of, weight_of


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    """The scheduler's limits. The defaults suit a CPU."""

    max_prefill_tokens: int = 256  # per step; each decoding request adds its own token
    max_running: int = 64
    max_waiting: int = 1024
    max_draft_tokens: int = 7  # per request and step
    rows_per_step: float = 3.0  # what an empty step costs, in rows: the time to read the weights
    max_rows_with_drafts: int = sys.maxsize  # on a GPU, the most that a graph takes
    # Whether the next step is planned while a prefill runs, or a request may be admitted. On a CPU
    # that would save little of a long step, and make a new request wait for two of them.
    plans_beside_prefill: bool = False

    @classmethod
    def of(cls, device: str, *, speculation: bool) -> Self:
        config = cls()
        if device != "cpu":
            config = cls(
                4096, 256, rows_per_step=32, max_rows_with_drafts=256, plans_beside_prefill=True
            )
        return config if speculation else replace(config, max_draft_tokens=0)

    def break_even(self, decoding: int) -> float:
        """The chance of acceptance at which a draft token pays for its row."""
        return max(0.25, decoding / (decoding + self.rows_per_step))


def chunk_sizes(pending: list[int], flows: list[Flow], budget: int) -> list[int]:
    """Share a step among requests, given oldest first with the tokens that each has pending.

    Decodes always run, and beside them prefill gets a quarter of the budget, to keep them steady.
    Higher priorities go first, and then the tenant, key, end user and request with the least to
    prefill, so that a warm request waits neither behind a cold one nor behind a flood. The oldest
    is sure of a quarter of what there is, so that it cannot starve.
    """
    sizes = [int(tokens == 1) for tokens in pending]
    if any(sizes):
        budget //= 4
    prefills = [index for index, tokens in enumerate(pending) if tokens > 1]
    if prefills:
        sizes[prefills[0]] = min(pending[prefills[0]], max(1, budget // 4))
        budget -= sizes[prefills[0]]
    backlogs: Counter[Group] = Counter()
    for index in prefills:
        backlogs.update(dict.fromkeys(groups_of(flows[index]), pending[index]))

    def rank(index: int) -> tuple[int, ...]:
        priority, *groups = groups_of(flows[index])
        return -weight_of(priority), *(backlogs[group] for group in groups), pending[index]

    for index in sorted(prefills, key=rank):
        more = min(pending[index] - sizes[index], budget)
        sizes[index] += more
        budget -= more
    return sizes
