"""`ace-fleet simulate`: what a cache size, a policy and a routing would make of a trace."""

import json
import sys
from dataclasses import asdict
from typing import IO, TYPE_CHECKING, Any, get_args

import click

from ace_fleet.commands.options import Tokens
from bus.catalog import Eviction

if TYPE_CHECKING:
    from gateway.simulator import Outcome, Served, Setup


@click.command()
@click.argument("file", metavar="TRACE", type=click.File("rb"))
@click.option("--capacity-tokens", default="1M", type=Tokens(1), help="Each engine's cache.")
@click.option("--engines", default=1, type=click.IntRange(1, 256))
@click.option("--policy", default="adaptive", type=click.Choice([*get_args(Eviction), "belady"]))
@click.option("--routing", default="locality", type=click.Choice(["locality", "round_robin"]))
@click.option(
    "--block-tokens",
    default=512,
    type=click.IntRange(1, 1 << 20),
    help="The tokens that one of the trace's ids stands for.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def simulate(file: IO[bytes], block_tokens: int, as_json: bool, **options: Any) -> None:
    """Replay a Mooncake-format trace, and print its hit rate.

    TRACE is JSON Lines, plain or gzip; - reads standard input.
    """
    from gateway import simulator

    setup = simulator.Setup(**options)
    try:
        trace = simulator.read_trace(file, block_tokens)
    except simulator.TraceError as error:
        raise click.ClickException(f"{getattr(file, 'name', 'TRACE')}: {error}") from None
    hidden = not sys.stderr.isatty()
    with click.progressbar(length=len(trace.requests), file=sys.stderr, hidden=hidden) as bar:
        outcome = simulator.simulate(trace, setup, lambda done: bar.update(done - bar.pos))
    click.echo(_as_json(setup, block_tokens, outcome) if as_json else _as_table(setup, outcome))


def _as_json(setup: "Setup", block_tokens: int, outcome: "Outcome") -> str:
    def figures(served: "Served") -> dict[str, float]:
        return {"hit_rate": served.hit_rate, **asdict(served)}

    return json.dumps(
        {
            **figures(outcome.total),
            "imbalance": outcome.imbalance,
            **asdict(setup),
            "block_tokens": block_tokens,
            "per_engine": [figures(engine) for engine in outcome.engines],
        }
    )


def _as_table(setup: "Setup", outcome: "Outcome") -> str:
    def row(name: object, served: "Served") -> str:
        counts = f"{served.requests:>10,}{served.prompt_tokens:>17,}{served.cached_tokens:>17,}"
        return f"{name:<6}{counts}{served.hit_rate:>10.1%}"

    lines = [f"engine{'requests':>10}{'prompt tokens':>17}{'cached tokens':>17}{'hit rate':>10}"]
    about = f"{setup.capacity_tokens:,} tokens an engine, {setup.policy} eviction"
    if setup.engines > 1:
        lines += [row(number, engine) for number, engine in enumerate(outcome.engines, 1)]
        about += f", {setup.routing} routing; busiest engine {outcome.imbalance:.2f} times the mean"
    return "\n".join([*lines, row("all", outcome.total), "", about])
