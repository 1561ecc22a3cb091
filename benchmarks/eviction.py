"""Token hit rates of LRU, adaptive eviction and Belady's optimum, on traces of block ids.

python -m benchmarks.eviction TRACE... [--sizes 1 3 10]
"""

import argparse
from pathlib import Path

from gateway.simulator import Setup, read_trace, simulate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--sizes", nargs="+", type=float, default=[1, 3, 10], help="million tokens")
    arguments = parser.parse_args()

    print("| Trace | Cache | LRU | Adaptive | Belady | Adaptive ÷ LRU | Of the way to Belady |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    for path in arguments.traces:
        with path.open("rb") as file:
            trace = read_trace(file)
        for size in arguments.sizes:
            lru, adaptive, belady = (
                simulate(trace, Setup(round(size * 1e6), policy=policy)).total.hit_rate
                for policy in ("lru", "adaptive", "belady")
            )
            ratio = f"{adaptive / lru:.3f}" if lru else ""
            way = f"{(adaptive - lru) / (belady - lru):.0%}" if belady - lru > 0.01 else ""
            print(
                f"| {path.name.partition('.')[0]} | {size:g}M | {lru:.1%} | {adaptive:.1%} "
                f"| {belady:.1%} | {ratio} | {way} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
