"""Runs a fleet under a steady mix of work, and exits with 1 if any of its processes grows."""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import aiohttp
import click

from benchmarks.rig.fleet import ALIAS, Fleet
from benchmarks.rig.load_generator import ExternalEngines, send_new_prompts
from benchmarks.rig.resource_usage import ResourceUsage, sample_usage
from benchmarks.rig.traffic import Traffic

SAMPLE_SECONDS = 10
EXTERNAL = "outside"
MODEL_WORDS = 8_000  # an engine keeps 32 MB of logits, which bytes alone would take hours to fill
FILL_PER_SECOND = 400
FILL = (  # alias, requests, and the messages and new characters of each
    (EXTERNAL, 3_000, 61, 900),  # the observer's segments and lines
    (EXTERNAL, 60_000, 3, 900),  # the observer's prompts, and its index of 60,000 nodes
    (ALIAS, 30_000, 1, 40),  # each engine's history for adaptive eviction
    (ALIAS, 3_000, 31, 900),  # its remembered tokens
)
# Flat: from the second sixth of the run to the last, no median rises by more than this.
ALLOWED_MEGABYTES, ALLOWED_SHARE, ALLOWED_DESCRIPTORS = 2.0, 0.02, 4

Sample = dict[str, ResourceUsage]


@click.command(help=__doc__)
@click.option("--minutes", default=30.0, type=click.FloatRange(min=1))
@click.option("--fill/--no-fill", default=True, help="First fill all that is bounded.")
@click.option("--per-second", default=4, help="To the hosted engines, and as many to outside ones.")
def main(minutes: float, fill: bool, per_second: int) -> None:
    folder = Path(tempfile.mkdtemp(prefix="ace-soak-"))
    click.echo(f"The logs and samples are in {folder}.", err=True)
    samples, external_requests = [], 0
    with Fleet(folder, MODEL_WORDS) as fleet, ExternalEngines(fleet, EXTERNAL, endpoints=2):
        send = partial(send_new_prompts, fleet.gateways, fleet.key)
        problems = operate(fleet)
        for alias, requests, messages, characters in FILL if fill else ():
            problems += send(alias, requests, FILL_PER_SECOND, messages, characters)
        fleet.await_usage()
        end = time.monotonic() + 60 * minutes
        with Traffic(fleet, per_second) as traffic:
            while time.monotonic() < end:
                problems += send(EXTERNAL, SAMPLE_SECONDS * per_second, per_second)
                external_requests += SAMPLE_SECONDS * per_second
                samples.append(sample_usage(fleet))
                with (folder / "samples.jsonl").open("a") as file:
                    print(json.dumps(samples[-1]), file=file)
                problems += operate(fleet)
    calls = traffic.calls()
    click.echo(f"{len(calls) + external_requests} requests in {minutes:.0f} minutes.\n")
    click.echo("\n".join(table(samples)))
    problems += [*growth(samples), *(call.error for call in calls if call.error)]
    if problems:
        sys.exit("\n".join(problems))


def operate(fleet: Fleet) -> list[str]:
    """What operators and their monitoring do meanwhile. Returns what went wrong."""
    try:
        key = fleet.admin("dev_keys", {"name": f"soak-{time.time_ns()}"})
        fleet.admin(f"dev_keys/{key['id']}", method="DELETE")
        for path in ("endpoints", "workers", "requests"):
            fleet.admin(path)
        for role in fleet.roles:
            fleet.metrics(role)
        asyncio.run(watch_the_cache(fleet))
    except (OSError, aiohttp.ClientError) as error:
        return [f"An operator's call failed: {error!r}"]
    return []


async def watch_the_cache(fleet: Fleet) -> None:
    async with (
        aiohttp.ClientSession(headers={"Authorization": f"Bearer {fleet.token}"}) as session,
        session.ws_connect(f"{fleet.control.url}/ws/cache", max_msg_size=0) as socket,
    ):
        await socket.receive_str()


def early_and_late(samples: Sequence[Sample], name: str, field: str) -> tuple[float, float]:
    values = [getattr(sample[name], field) for sample in samples if name in sample]
    sixth = max(1, len(values) // 6)
    return statistics.median(values[sixth : 2 * sixth]), statistics.median(values[-sixth:])


def table(samples: Sequence[Sample]) -> Iterator[str]:
    yield "| Process | MB | File descriptors | Threads |\n| --- | ---: | ---: | ---: |"
    for name in samples[0]:
        columns = (("megabytes", 1), ("descriptors", 0), ("threads", 0))
        cells = [
            " → ".join(f"{value:.{digits}f}" for value in early_and_late(samples, name, field))
            for field, digits in columns
        ]
        yield f"| {name} | {' | '.join(cells)} |"


def growth(samples: Sequence[Sample]) -> Iterator[str]:
    for name, first in samples[0].items():
        if any(name not in sample or sample[name].pid != first.pid for sample in samples):
            yield f"{name} was started anew."
        early, late = early_and_late(samples, name, "megabytes")
        if late - early > max(ALLOWED_MEGABYTES, ALLOWED_SHARE * early):
            yield f"{name} grew from {early:.1f} to {late:.1f} MB."
        for field in ("descriptors", "threads"):
            early, late = early_and_late(samples, name, field)
            if late - early > ALLOWED_DESCRIPTORS:
                yield f"{name} went from {early:.0f} to {late:.0f} {field}."


if __name__ == "__main__":
    main()
