"""Ten turns over one long context.

Turn 1 finds nothing cached, so it is what the shortest of the ten prompts costs with no cache.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path

from benchmarks.peers.side_by_side import median_ttft, one_by_one, print_table, start_fleet
from benchmarks.workloads.datasets import variant
from replay.client import Target
from replay.generated import Writer
from replay.summary import summarize
from replay.table import milliseconds, percent
from workers.engine.models import read_config

TURNS = 10
WORDS = 20  # of each question and each recorded reply
TURN_TOKENS = 2 * WORDS + 12  # with the template's


def report(flags: argparse.Namespace, model: Path) -> None:
    config = read_config(model)
    rows = [
        _measure(model, config.max_model_len, len(config.layers)),
        _measure(
            model, flags.long_tokens + TURNS * TURN_TOKENS, flags.long_layers or len(config.layers)
        ),
    ]
    head = ["Context", "Turn 1", "Turns 2 to 10, P50", "Slowest", "Turn 1 ÷ P50", "÷ slowest"]
    print_table([*head, "Not computed"], rows)


def _measure(model: Path, window: int, layers: int) -> list[str]:
    writer = Writer(window)
    context = writer.message("system", window - TURNS * TURN_TOKENS)
    turns = writer.dialogue(context, TURNS, WORDS, WORDS).turns()
    with ExitStack() as stack:
        longer = variant(stack, model, max_position_embeddings=window, num_hidden_layers=layers)
        fleet = start_fleet(stack, longer, f"--kv-tokens={window + 1024}")
        target = Target(fleet.url, fleet.key, max_tokens=2, timeout=3600)
        first, *later = results = one_by_one({"": target}, turns)[""]
    assert not any(each.error for each in results), "A turn did not fit in the window."
    cold, warm = median_ttft([first]), median_ttft(later)
    slowest = max(median_ttft([each]) for each in later)
    return [
        f"{first.prompt_tokens:,} to {later[-1].prompt_tokens:,}",
        *(milliseconds(1000 * seconds) for seconds in (cold, warm, slowest)),
        *(f"{cold / seconds:.0f}" for seconds in (warm, slowest)),
        percent(summarize(results).hit_rate),
    ]
