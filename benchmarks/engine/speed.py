"""An ACE engine through its gateway, against llama.cpp and vLLM called directly.

Speculation is off, since replies to generated words repeat themselves. Each figure is the median
of the rounds, and a ratio is the median of each round's ratio to the better peer.
"""

import argparse
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import psutil

from ace_kernels import FULL
from benchmarks.engine.core_limits import measure_limits
from benchmarks.engine.model_speed import Case, roofline_seconds
from benchmarks.peers.flags import add_peer_flags, start_llama, start_vllm
from benchmarks.peers.side_by_side import (
    Targets,
    decode_rate,
    in_turn,
    median_ttft,
    one_by_one,
    print_table,
    start_fleet,
    with_reply_length,
)
from benchmarks.rig.hub_model import SMALL_MODEL, fetch_model
from benchmarks.rig.running_fleet import RunningFleet
from bus.catalog import Quantization
from replay.client import Target
from replay.generated import Writer
from replay.workload import Conversation, Turn
from workers.engine.models import ModelConfig, read_config
from workers.machine.devices import count_cores

KV_TOKENS = 32_768
STREAMS = 8
REPLY_TOKENS = 48
FRAME_TOKENS = 16  # what the template and a short question add to a system prompt
FORMATS: dict[str, tuple[Quantization, str]] = {"16-bit": ("none", "F16"), "int8": ("int8", "Q8_0")}


COLD = Case("Cold, 2,000 tokens", cached=0, new=2000)
WARM = Case("Warm, 2,000 + 30", cached=2000, new=30)
ONE = Case("Decode, one stream", cached=1024, new=1)
EIGHT = Case("Decode, eight streams", cached=1024, new=1, streams=STREAMS)

Round = tuple[Case, dict[str, float]]  # seconds by server, for a first token or a step


def _conversation(seed: str, tokens: int, turns: int) -> Conversation:
    writer = Writer(seed)
    return writer.dialogue(writer.message("system", tokens - FRAME_TOKENS), turns, 2, 17)


def _first_tokens(targets: Targets, rounds: int) -> Iterator[Round]:
    for number in range(rounds):
        for turn in _conversation(f"prefill {number}", COLD.new, turns=4).turns():
            results = one_by_one(with_reply_length(targets, 1), [turn])
            waits = {name: median_ttft(each) for name, each in results.items()}
            yield COLD if turn.number == 1 else WARM, waits


def _decodes(targets: Targets, rounds: int) -> Iterator[Round]:
    turns = [_conversation(f"decode {n}", ONE.cached, turns=1).turns()[0] for n in range(STREAMS)]
    in_turn(with_reply_length(targets, 1), [turns])  # so that the rounds find their prompts cached
    for case in [ONE, EIGHT] * rounds:
        results = in_turn(with_reply_length(targets, REPLY_TOKENS), [turns[: case.streams]])
        yield case, {name: case.streams / decode_rate(each) for name, each in results.items()}


def _report(
    rounds: Sequence[Round], ours: str, peers: Sequence[str], least: dict[Case, float]
) -> None:
    rows = []
    for case in least:
        runs = [seconds for each, seconds in rounds if each == case]
        medians = {name: statistics.median(run[name] for run in runs) for name in [ours, *peers]}
        row = [case.name, *map(case.show, medians.values()), "-"]
        if peers:
            ratios = sorted(run[min(peers, key=medians.__getitem__)] / run[ours] for run in runs)
            row[-1] = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        rows.append([*row, f"{least[case] / medians[ours]:.0%}"])
    print_table(["", ours, *peers, "Times as fast", "Of the cores' limit"], rows)


def _report_memory(fleet: RunningFleet, config: ModelConfig, quantization: Quantization) -> None:
    """The pool counts as far as it has been used, since untouched pages take no memory."""
    family = psutil.Process(fleet.process.pid).children(recursive=True)
    engine = max(each.memory_info().rss for each in family)
    (tree,) = fleet.admin("cache/tree")["endpoints"]
    weights = config.weight_bytes("auto", quantization, "cpu")
    kv = tree["used_tokens"] * config.slot_bytes("auto", "cpu")[FULL]
    sizes = {"resident": engine, "weights": weights, "KV": kv, "the rest": engine - weights - kv}
    print("Engine, MB:", ", ".join(f"{name} {size / 1e6:,.0f}" for name, size in sizes.items()))
    print()


def _warm_up() -> list[Turn]:
    return _conversation("warm-up", 300, turns=2).turns()


def measure(flags: argparse.Namespace, model: Path) -> None:
    with ExitStack() as stack:
        targets = start_vllm(stack, flags, model)
        fleets, peers = {}, {}
        for name in flags.formats:
            quantization, gguf_type = FORMATS[name]
            options = f"--quantization={quantization}", f"--kv-tokens={KV_TOKENS}"
            fleet = fleets[name] = start_fleet(stack, model, "--no-speculation", *options)
            llama = start_llama(stack, flags, model, gguf_type, STREAMS, window=2304)
            peers[name] = [*llama, *targets.keys() & {"vLLM"}]
            targets |= {f"ACE {name}": Target(fleet.url, fleet.key), **llama}
        one_by_one(with_reply_length(targets, 8), _warm_up())
        rounds = [*_first_tokens(targets, flags.rounds), *_decodes(targets, flags.rounds)]
        limits, config = measure_limits(count_cores()), read_config(model)
        for name, fleet in fleets.items():
            quantization, _ = FORMATS[name]
            least = {
                case: roofline_seconds(config, case, limits, "auto", quantization)
                for case in (COLD, WARM, ONE, EIGHT)
            }
            _report(rounds, f"ACE {name}", peers[name], least)
            _report_memory(fleet, config, quantization)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--rounds", type=int, default=3)
    add_peer_flags(parser)
    flags = parser.parse_args()
    measure(flags, fetch_model(flags.model))


if __name__ == "__main__":
    main()
