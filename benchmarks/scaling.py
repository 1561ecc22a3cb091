"""Prints what each process spends on an engine and on a request."""

import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click

from benchmarks.rig.fleet import ALIAS, Fleet
from benchmarks.rig.load_generator import ExternalEngines, send_new_prompts
from benchmarks.rig.resource_usage import sample_usage
from gateway.server import allow_open_files

# Only the first gateway is sent requests, so the second shows what it costs to follow them.
COLUMNS = {
    "gateway-1": "Serving gateway",
    "gateway-2": "Each other gateway",
    "redis": "Redis",
    "control: web server": "Observer",
    "control: tasks": "Usage writer",
    "postgres": "PostgreSQL",
}
SHAPES = [(1, 2), (1, 32), (1, 256), (32, 32)]  # destinations, and the endpoints of each
IDLE_SECONDS = 5


@click.command(help=__doc__)
@click.option("--requests", default=1_000, type=click.IntRange(min=100), help="For each row.")
@click.option("--per-second", default=200, type=click.IntRange(min=1))
def main(requests: int, per_second: int) -> None:
    allow_open_files()
    with (
        tempfile.TemporaryDirectory() as folder,
        Fleet(Path(folder)) as fleet,
        ExitStack() as ending,
    ):
        report = Report(fleet, per_second)
        ending.callback(click.echo, report)  # what was measured, even if a later row fails
        report.measure("2 ACE engines", ALIAS, requests // 4)
        for destinations, endpoints in SHAPES:
            with ExitStack() as stack:
                for number in range(destinations):
                    stack.enter_context(ExternalEngines(fleet, f"pool-{number}", endpoints))
                report.measure(f"{destinations} x {endpoints} outside", "pool-0", requests)


class Report:
    def __init__(self, fleet: Fleet, per_second: int) -> None:
        self._fleet = fleet
        self._per_second = per_second
        self._tables: dict[str, list[str]] = {}

    def __str__(self) -> str:
        rule = _row("---", ["---:"] * len(COLUMNS))
        return "\n\n".join(
            "\n".join([_row(title, COLUMNS.values()), rule, *rows])
            for title, rows in self._tables.items()
        )

    def measure(self, name: str, alias: str, requests: int) -> None:
        self._send(alias, requests // 10)
        idle, idle_seconds = self._cpu_seconds_of(partial(time.sleep, IDLE_SECONDS))
        busy, seconds = self._cpu_seconds_of(partial(self._send, alias, requests))
        shares = {part: idle[part] / idle_seconds for part in COLUMNS}
        costs = [(busy[part] - shares[part] * seconds) / requests for part in COLUMNS]
        readings = sample_usage(self._fleet)
        self._add("CPU ms a request", name, (f"{1000 * cost:.2f}" for cost in costs))
        self._add("Idle, % of a core", name, (f"{100 * share:.1f}" for share in shares.values()))
        self._add("MB", name, (f"{readings[part].megabytes:.0f}" for part in COLUMNS))
        click.echo(f"{name}: {requests / seconds:.0f} requests a second, all stored.", err=True)

    def _send(self, alias: str, requests: int) -> None:
        fleet = self._fleet
        first = fleet.gateways[:1]
        if failures := send_new_prompts(first, fleet.key, alias, requests, self._per_second):
            raise click.ClickException(f"{len(failures)} requests failed. {failures[0]}")
        time.sleep(1)  # for the gateway to hand over its last records
        fleet.await_usage()

    def _cpu_seconds_of(self, work: Callable[[], None]) -> tuple[dict[str, float], float]:
        """By part, and the seconds that passed."""
        before, began = sample_usage(self._fleet), time.monotonic()
        work()
        after = sample_usage(self._fleet)
        spent = {part: after[part].cpu_seconds - before[part].cpu_seconds for part in COLUMNS}
        return spent, time.monotonic() - began

    def _add(self, title: str, name: str, cells: Iterable[str]) -> None:
        self._tables.setdefault(title, []).append(_row(name, cells))


def _row(name: str, cells: Iterable[str]) -> str:
    return f"| {name} | {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
