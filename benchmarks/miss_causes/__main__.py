"""Runs the episodes in a seeded order, and compares each request's diagnosis with its label.

The exit status is 1 if under 99% of the causes are right, or if any advice is wrong.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.miss_causes.episodes import PLAN, Episode, Label
from benchmarks.miss_causes.fleet import Fleet
from benchmarks.miss_causes.prompts import Prompts

TARGET = 0.99
RECORD_SECONDS = 5  # a request's record is complete within this time

# Words of the advice that helps with each true cause. For any other cause, all advice is wrong.
# No episode reroutes from a busy or broken endpoint, so a reroute needs none.
_REMEDIES = {
    "skill_off": "Turn on Radix Cache Attention",
    "engine_restarted": "engine's log",
    "flushed": "fills again",
    "evicted": "larger KV cache",
    "time_or_id": "changing part last",
    "edited": "changing part last",
    "history_trimmed": "Trim rarely",
}


def run(fleet: Fleet, prompts: Prompts) -> list[tuple[Label, dict[str, Any]]]:
    """Each request's label, with its record."""
    order = [(episode, name) for episode, name, times in PLAN for _ in range(times)]
    prompts.shuffle(order)
    labels = []
    for script, destination in order:
        episode = Episode(script.__name__, destination, fleet, prompts)
        script(episode)
        labels += episode.labels
    time.sleep(RECORD_SECONDS)
    return [(each, fleet.up.admin(f"requests/{each.request_id}")) for each in labels]


def report(results: list[tuple[Label, dict[str, Any]]]) -> bool:
    sent, right = Counter[str](), Counter[str]()
    wrong_advice = 0
    for label, record in results:
        diagnosis = record["diagnosis"] or {"advice": "", "explanation": "It has no diagnosis."}
        is_right = bool(record["diagnosis"]) and record["miss_cause"] == label.cause
        remedy, advice = _REMEDIES.get(label.cause), diagnosis["advice"]
        misleads = bool(advice) and not (remedy and remedy in advice)
        sent[label.cause] += 1
        right[label.cause] += is_right
        wrong_advice += misleads
        if misleads or not is_right:
            reuse = f"{record['cached_tokens']} of {record['prompt_tokens']} reused"
            print(
                f"{label}: {record['miss_cause']!r}, {reuse}. {diagnosis['explanation']} {advice}"
            )
    for cause, count in sent.most_common():
        print(f"{cause or 'no miss':<18}{right[cause]:>4} of {count}")
    share = right.total() / sent.total()
    print(f"{right.total()} of {sent.total()} right ({share:.1%}); wrong advice: {wrong_advice}")
    return share >= TARGET and not wrong_advice


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", type=Path, required=True, help="the executable")
    parser.add_argument("--seed", type=int, default=1)
    flags = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        results = run(Fleet(stack, folder, flags.llama_server), Prompts(flags.seed))
    sys.exit(0 if report(results) else 1)


if __name__ == "__main__":
    main()
