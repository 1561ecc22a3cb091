"""`ace-fleet doctor`: its flags, its report and its exit status."""

import sys
from pathlib import Path
from typing import get_args

import click
import msgspec

from ace_fleet.commands import options
from ace_fleet.doctor.findings import CheckOptions, Finding, Role
from ace_fleet.environment import setting
from ace_fleet.installation import install_engine_extra

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}
_GPU_REPORT = "ace-fleet-gpu-report.md"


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
@click.option(
    "--gpu",
    is_flag=True,
    help="Instead, check and time the ACE engine on the GPU, within ten minutes.",
)
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    show_default=_GPU_REPORT,
    help="Where --gpu writes its report.",
)
def doctor(
    role: Role | None,
    data_dir: Path,
    host: str,
    port: int,
    as_json: bool,
    gpu: bool,
    report: Path | None,
) -> None:
    """Check a set-up, and say what to fix. Exits with 1 if anything fails."""
    if report and not gpu:
        raise click.UsageError("--report goes with --gpu.")
    if gpu and (as_json or role):
        raise click.UsageError("--gpu checks only the GPU, and takes neither --role nor --json.")
    if gpu:
        sys.exit(not _check_gpu((report or Path(_GPU_REPORT)).expanduser()))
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


def _check_gpu(report: Path) -> bool:
    try:
        from workers.engine.gpu_check.report import run_check
        from workers.engine.gpu_check.rig import NoGpuError, find_rig
    except ModuleNotFoundError as error:
        raise click.ClickException(
            f"The GPU check needs {error.name}. Install a CUDA build of torch, which brings "
            f"Triton, and run `{install_engine_extra()}`."
        ) from error
    try:
        return run_check(find_rig(), report)
    except NoGpuError as error:
        raise click.ClickException(str(error)) from error
    except OSError as error:
        raise click.ClickException(f"The report cannot be written: {error}.") from error


def _show(finding: Finding) -> None:
    level = click.style(f"{finding.level:<6}", fg=_COLOURS[finding.level])
    click.echo(f"{level}{finding.check:<13}{_printable(finding.detail)}")
    if finding.fix:
        click.echo(f"{'':<19}Fix: {_printable(finding.fix)}")


def _printable(text: str) -> str:
    """Removes control characters, which names and engines' errors may contain."""
    return "".join(each if each.isprintable() else " " for each in text)
