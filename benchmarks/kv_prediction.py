"""Compares the KV tokens that `deployments/check` predicts with those that engines then report."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import click

from benchmarks.rig.process import until
from benchmarks.rig.running_fleet import RunningFleet

_START_SECONDS = 900
_VLLM_CAPACITY = re.compile(r"KV cache size: ([\d,]+) tokens")


def deploy(fleet: RunningFleet, body: dict[str, Any]) -> str:
    """Returns the deployment's path, once it is ready."""
    path = f"deployments/{fleet.admin('deployments', body)['id']}"
    until(lambda: fleet.admin(path)["status"] in ("ready", "failed"), "a start", _START_SECONDS)
    if fleet.admin(path)["status"] == "failed":
        raise click.ClickException("\n".join(fleet.admin(f"{path}/logs")["lines"][-40:]))
    return path


def reported_tokens(fleet: RunningFleet, path: str) -> int:
    """From vLLM's log, and from an ACE engine's tree."""

    def capacities() -> list[int]:
        logged = _VLLM_CAPACITY.findall("\n".join(fleet.admin(f"{path}/logs")["lines"]))
        trees = [each["capacity_tokens"] for each in fleet.admin("cache/tree")["endpoints"]]
        return [int(count.replace(",", "")) for count in logged] or list(filter(None, trees))

    until(lambda: bool(capacities()), "its capacity", 60)
    return capacities()[0]


def remove(fleet: RunningFleet, path: str) -> None:
    fleet.admin(path, method="DELETE")
    until(lambda: not fleet.admin("workers")["results"][0]["engines"], "its stop", 120)


@click.command(help=__doc__)
@click.option("--runtime", "runtimes", multiple=True, metavar="NAME=PATH")
@click.argument("bodies", nargs=-1, required=True, type=json.loads, metavar="DEPLOYMENT_JSON...")
def main(runtimes: tuple[str, ...], bodies: tuple[dict[str, Any], ...]) -> None:
    flags = ["--no-engine", "--allow-extra-args", *(f"--runtime={each}" for each in runtimes)]
    with tempfile.TemporaryDirectory() as folder, RunningFleet(Path(folder), *flags) as fleet:
        until(lambda: bool(fleet.admin("workers")["results"]), "its worker", 120)
        for number, body in enumerate(bodies):
            check = fleet.admin("deployments/check", body)
            path = deploy(fleet, {"name": f"model-{number}"} | body)
            predicted, reported = check["kv_tokens"], reported_tokens(fleet, path)
            click.echo(
                f"{body['model']} on {check['runtime']}: predicted {predicted:,}, "
                f"reported {reported:,} ({predicted / reported - 1:+.1%})"
            )
            remove(fleet, path)


if __name__ == "__main__":
    main()
