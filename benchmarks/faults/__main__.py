"""Prints the faults of docs/benchmarks.md, and exits with 1 if the fleet missed a target."""

import sys
import tempfile
from pathlib import Path

import click

from benchmarks.faults.experiment import Outcome, run_experiment
from benchmarks.faults.scenarios import FAULTS
from benchmarks.rig.fleet import Fleet


@click.command()
@click.argument("words", nargs=-1)
@click.option("--outage", default=27.0, help="Seconds. The default outlasts every time-out.")
def main(words: tuple[str, ...], outage: float) -> None:
    """Runs the faults whose names hold one of WORDS; without any, all."""
    names = [name for name in FAULTS if any(w.lower() in name.lower() for w in words or [""])]
    if not names:
        raise click.BadParameter(f"the faults are: {'; '.join(FAULTS)}")
    folder = Path(tempfile.mkdtemp(prefix="ace-faults-"))
    click.echo(f"The logs are in {folder}.", err=True)
    problems = []
    with Fleet(folder) as fleet:
        click.echo(
            "| Fault | Requests | Failed on the killed process | Failed elsewhere "
            "| Seconds to recover | Records lost |\n| --- | ---: | ---: | ---: | ---: | ---: |"
        )
        for name in names:
            outcome = run_experiment(fleet, FAULTS[name], outage)
            click.echo(
                f"| {name} | {outcome.requests} | {outcome.cut_off} | {len(outcome.failures)} "
                f"| {outcome.seconds:.1f} | {outcome.records_lost} |"
            )
            broken = outcome.failures + outcome.violations + missed_targets(name, outcome)
            problems += [f"{name}: {each}" for each in broken]
    if problems:
        sys.exit("\n".join(problems))


def missed_targets(name: str, outcome: Outcome) -> list[str]:
    missed = []
    if outcome.seconds > (limit := 15 if name.startswith("Redis") else 45):
        missed.append(f"Recovery took more than {limit} s.")
    if outcome.records_lost and name != "Gateway killed":  # its last 50 ms are in memory
        missed.append("Usage was lost.")
    return missed


if __name__ == "__main__":
    main()
