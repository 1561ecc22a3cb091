"""Token hit rates of LRU, adaptive eviction and Belady's optimum, on traces of block ids.

python -m benchmarks.cache.eviction TRACE... [--sizes 1 3 10] [--ratios]
"""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.cache.eviction_traffic import TRAFFIC, generate
from gateway.simulator import Setup, Trace, read_trace, simulate

Named = Iterable[tuple[str, Trace]]


def traces(names: list[str], seed: int) -> Iterator[tuple[str, Trace]]:
    for name in names:
        if name in TRAFFIC:
            yield name, generate(name, seed)
        else:
            with Path(name).open("rb") as file:
                yield Path(name).name.partition(".")[0], read_trace(file)


def hit_rate(trace: Trace, millions: float, policy: str) -> float:
    return simulate(trace, Setup(round(millions * 1e6), policy=policy)).total.hit_rate


def ratio(adaptive: float, lru: float) -> str:
    return f"{adaptive / lru:.3f}" if lru else ""


def print_hit_rates(named: Named, sizes: list[float]) -> None:
    print("| Trace | Cache | LRU | Adaptive | Belady | Adaptive ÷ LRU | Of the way to Belady |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    for name, trace in named:
        for size in sizes:
            lru, adaptive, belady = (
                hit_rate(trace, size, p) for p in ("lru", "adaptive", "belady")
            )
            way = f"{(adaptive - lru) / (belady - lru):.0%}" if belady - lru > 0.01 else ""
            print(
                f"| {name} | {size:g}M | {lru:.1%} | {adaptive:.1%} "
                f"| {belady:.1%} | {ratio(adaptive, lru)} | {way} |",
                flush=True,
            )


def print_ratios(named: Named, sizes: list[float]) -> None:
    print("| Adaptive ÷ LRU |", *(f"{size:g}M |" for size in sizes))
    print("| --- |", *("---: |" for _ in sizes))
    for name, trace in named:
        cells = [ratio(hit_rate(trace, s, "adaptive"), hit_rate(trace, s, "lru")) for s in sizes]
        print(f"| {name} |", *(f"{cell} |" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", help=f"files, or generated: {', '.join(TRAFFIC)}")
    parser.add_argument("--sizes", nargs="+", type=float, default=[1, 3, 10], help="million tokens")
    parser.add_argument("--ratios", action="store_true", help="only adaptive ÷ LRU, a row a trace")
    parser.add_argument("--seed", type=int, default=0, help="of generated traces")
    arguments = parser.parse_args()
    show = print_ratios if arguments.ratios else print_hit_rates
    show(traces(arguments.traces, arguments.seed), arguments.sizes)


if __name__ == "__main__":
    main()
