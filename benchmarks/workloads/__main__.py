"""What reuse is worth on public conversations, with a real model through the gateway."""

import argparse
from pathlib import Path

from benchmarks.peers.flags import add_peer_flags
from benchmarks.rig.hub_model import SMALL_MODEL, fetch_model
from benchmarks.workloads import cost, locality, long_context, reuse, skills

PARTS = {
    "reuse": reuse,
    "skills": skills,
    "cost": cost,
    "long": long_context,
    "locality": locality,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the sets that docs/benchmarks.md lists")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--scale", type=int, default=1, help="time this many times as much")
    parser.add_argument("--long-tokens", type=int, default=50_000)
    parser.add_argument("--long-layers", type=int, help="cut the longer model to so many")
    add_peer_flags(parser)
    flags = parser.parse_args()
    for name in flags.only:
        PARTS[name].report(flags, fetch_model(flags.model))


if __name__ == "__main__":
    main()
