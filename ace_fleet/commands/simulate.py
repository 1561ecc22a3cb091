"""`ace-fleet simulate`: what a cache size, a policy and a routing would make of a trace."""

import json
import sys
from dataclasses import asdict
from typing import IO, TYPE_CHECKING, Any, get_args

import click

from ace_fleet.commands.options import Count
from bus.catalog import Eviction

if TYPE_CHECKING:
    from gateway.simulator import LoadOutcome, Outcome, Served, Setup

_COUNTS = ("total", "engines")  # the fields of an outcome that the JSON has in another shape


@click.command()
@click.argument("file", metavar="TRACE", type=click.File("rb"))
@click.option("--capacity-tokens", default="1M", type=Count(1), help="Each engine's cache.")
@click.option("--engines", default=1, type=Count(1, 256))
@click.option("--policy", default="adaptive", type=click.Choice([*get_args(Eviction), "belady"]))
@click.option(
    "--routing", default="locality", type=click.Choice(["locality", "round_robin", "recorded"])
)
@click.option("--ace-engines", is_flag=True, help="Pull, protect and page as ACE engines do.")
@click.option(
    "--block-tokens",
    default=512,
    type=Count(1, 1 << 20),
    help="The tokens that one of the trace's ids stands for.",
)
@click.option(
    "--agents",
    type=Count(1, 4096),
    help="Run this many sessions at once for an hour, each turn sent after the last is answered.",
)
@click.option(
    "--queue/--no-queue",
    default=None,
    help="Time the requests with the gateway's queue, as --agents does, or without it.",
)
@click.option("--host-tokens", default="0", type=Count(0), help="Each engine's host tier.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def simulate(
    file: IO[bytes],
    block_tokens: int,
    agents: int | None,
    queue: bool | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Replay a Mooncake-format trace, and print its hit rate, and under load its waits.

    TRACE is JSON Lines, plain or gzip; - reads standard input.
    """
    from gateway import simulator

    setup = simulator.Setup(**options)
    is_timed = agents is not None or queue is not None
    if is_timed and setup.policy == "belady":
        raise click.UsageError("belady must know the order of requests, so it cannot be timed.")
    if is_timed and setup.ace_engines:
        raise click.UsageError("--ace-engines cannot be timed. Leave it out.")
    try:
        trace = simulator.read_trace(file, block_tokens)
        length, hidden = len(trace.requests), not sys.stderr.isatty()
        with click.progressbar(length=length, file=sys.stderr, hidden=hidden) as bar:
            if is_timed:
                outcome: Outcome = simulator.simulate_load(
                    trace,
                    setup,
                    agents,
                    queue=queue is not False,
                    on_progress=lambda share: bar.update(round(share * length) - bar.pos),
                )
            else:
                outcome = simulator.simulate(trace, setup, lambda done: bar.update(done - bar.pos))
    except simulator.TraceError as error:
        raise click.ClickException(f"{getattr(file, 'name', 'TRACE')}: {error}") from None
    if as_json:
        timing = {"agents": agents, "queue": queue is not False}
        stated = {**asdict(setup), "block_tokens": block_tokens, **(timing if is_timed else {})}
        click.echo(_as_json(stated, outcome))
        return
    click.echo(_as_table(setup, outcome))
    if isinstance(outcome, simulator.LoadOutcome):
        click.echo(_waits(outcome))


def _as_json(options: dict[str, object], outcome: "Outcome") -> str:
    def figures(served: "Served") -> dict[str, float]:
        return {"hit_rate": served.hit_rate, **asdict(served)}

    return json.dumps(
        {
            **figures(outcome.total),
            "imbalance": outcome.imbalance,
            **{name: value for name, value in vars(outcome).items() if name not in _COUNTS},
            **options,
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


def _waits(outcome: "LoadOutcome") -> str:
    return (
        f"{outcome.turns_per_hour:,.0f} turns an hour; first token after "
        f"{outcome.ttft_p50_ms / 1000:,.1f} s at P50, {outcome.ttft_p99_ms / 1000:,.1f} s at P99, "
        f"and {outcome.ttft_max_ms / 1000:,.1f} s at worst; "
        f"{outcome.still_waiting:,} still waiting at the end, and {outcome.refused:,} refused"
    )
