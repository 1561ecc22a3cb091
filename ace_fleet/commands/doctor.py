"""`ace-fleet doctor`: its flags, its report and its exit status."""

import sys
from pathlib import Path
from typing import get_args

import click
import msgspec

from ace_fleet.commands import options
from ace_fleet.doctor.findings import CheckOptions, Finding, Role
from ace_fleet.environment import setting

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}


@click.command()
@click.option(
    "--role",
    type=click.Choice(get_args(Role)),
    show_default="up; with REDIS_URL, fleet",
    help="What this machine is to run. `fleet` looks at all that the environment leads to.",
)
@options.data_dir("That of `up`, or of a worker.")
@options.address
@click.option("--json", "as_json", is_flag=True, help="Print the findings as a JSON array.")
def doctor(role: Role | None, data_dir: Path, host: str, port: int, as_json: bool) -> None:
    """Check a set-up, and say what to fix. Exits with 1 if anything fails."""
    from ace_fleet.doctor.checks import run_checks

    role = role or ("fleet" if setting("REDIS_URL") else "up")
    findings = []
    for finding in run_checks(CheckOptions(role, data_dir, host, port)):
        findings.append(finding)
        if not as_json:
            _show(finding)
    levels = [finding.level for finding in findings]
    if as_json:
        click.echo(msgspec.json.encode(findings))
    else:
        click.echo(f"\nFailures: {levels.count('fail')}. Warnings: {levels.count('warn')}.")
    sys.exit("fail" in levels)


def _show(finding: Finding) -> None:
    level = click.style(f"{finding.level:<6}", fg=_COLOURS[finding.level])
    click.echo(f"{level}{finding.check:<13}{_printable(finding.detail)}")
    if finding.fix:
        click.echo(f"{'':<19}Fix: {_printable(finding.fix)}")


def _printable(text: str) -> str:
    """Removes control characters, which names and engines' errors may contain."""
    return "".join(each if each.isprintable() else " " for each in text)
