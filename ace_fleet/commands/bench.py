"""`ace-fleet bench`: what a server's cache does for a set of conversations."""

import asyncio
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from ace_fleet.commands.options import Count, Fraction
from ace_fleet.commands.workload_file import read_workload
from replay.workload import Conversation

if TYPE_CHECKING:
    from replay.bench import Bench
    from replay.summary import Summary

_PLOT_FORMATS = (".png", ".svg", ".pdf")


def _plot_path(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    """Checks the plot's path before the replay, which may take hours."""
    if path and (path.suffix.lower() not in _PLOT_FORMATS or not path.parent.is_dir()):
        raise click.BadParameter(f"name a {', '.join(_PLOT_FORMATS)} file in a folder that exists")
    if path and find_spec("matplotlib") is None:
        raise click.BadParameter("plots need the `plot` extra: run `pip install matplotlib`")
    return path


@click.command()
@click.argument("workload")
@click.option("--url", default="http://127.0.0.1:8000", help="Any OpenAI-compatible server.")
@click.option("--key", default="", envvar="ACE_KEY", show_envvar=True, help="Its API key.")
@click.option("--model", default="default")
@click.option("--concurrency", default=1, type=Count(1, 10_000), help="Users at once.")
@click.option(
    "--think-time",
    default=0.0,
    type=Fraction(0, 3600),
    help="Seconds between a conversation's turns.",
)
@click.option("--conversations", type=Count(1), help="Replay only the first so many.")
@click.option("--max-tokens", default=16, type=Count(1, 1 << 20), help="Of each reply.")
@click.option(
    "--timeout",
    default=600.0,
    type=Fraction(0, 86_400, min_open=True),
    help="Seconds for each request.",
)
@click.option("--seed", default=0, help="Of a built-in workload.")
@click.option("--cold", is_flag=True, help="Send a new cache_salt, so that nothing starts cached.")
@click.option("--compare-skills", is_flag=True, help="Run off, static and radix on an ACE Fleet.")
@click.option(
    "--admin-token", envvar="ACE_ADMIN_TOKEN", show_envvar=True, help="To compare skills."
)
@click.option("--control-url", show_default="--url", help="The console's, to compare skills.")
@click.option("--tenant", default="bench", help="Of the keys that are made to compare skills.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=_plot_path,
    help="Draw the figures in this PNG, SVG or PDF file.",
)
def bench(workload: str, compare_skills: bool, as_json: bool, **options: Any) -> None:
    """Replay conversations, and print time to first token and hit rate.

    WORKLOAD is a JSON Lines file, plain or gzip, with {"messages": [...]} on each line; - for
    standard input; or a built-in one: agent, chat, rag or unique.
    """
    if compare_skills and not options["admin_token"]:
        raise click.UsageError("--compare-skills makes its own keys, so it needs --admin-token.")
    conversations = read_workload(workload, options["seed"])[: options["conversations"]]
    played, whole = _replay(conversations, compare_skills, options)

    from replay.table import as_table, counted

    runs = played.summaries()
    settings = {
        name: options[name] for name in ("model", "concurrency", "think_time", "max_tokens")
    }
    figures = {"skills": runs} if compare_skills else msgspec.structs.asdict(runs[""])
    report = {"workload": workload, **settings, "complete": whole, **figures}
    title = (
        f"Workload {'stdin' if workload == '-' else Path(workload).name}, "
        f"model {options['model']}: {counted(len(conversations), 'conversation')}, "
        f"{min(options['concurrency'], len(conversations)):,} at a time"
        f"{'' if whole else ', cut short'}"
    )
    click.echo(msgspec.json.encode(report) if as_json else as_table(runs, title))
    if options["plot"]:
        _plot(played, runs, title, options["plot"])
    if not whole or any(run.failed or not run.requests for run in runs.values()):
        sys.exit(1)


def _replay(
    conversations: list[Conversation], compare_skills: bool, options: Mapping[str, Any]
) -> tuple["Bench", bool]:
    """The results, and whether the replay reached its end."""
    from replay.bench import Bench, cold
    from replay.client import Target, TargetError
    from replay.run import LoadProfile
    from replay.skills import SETTINGS

    target = Target(*(options[name] for name in ("url", "key", "model", "max_tokens", "timeout")))
    load = LoadProfile(options["concurrency"], options["think_time"])
    requests = sum(len(each.turns()) for each in conversations)
    requests *= len(SETTINGS) if compare_skills else 1
    hidden = not sys.stderr.isatty()
    with click.progressbar(length=requests, show_pos=True, file=sys.stderr, hidden=hidden) as bar:
        bench = Bench(conversations, load, on_request=lambda: bar.update(1))
        if compare_skills:
            control = Target(options["control_url"] or target.url).root
            work = bench.compare_skills(target, control, options["admin_token"], options["tenant"])
        else:
            work = bench.run(cold(target) if options["cold"] else target)
        try:
            asyncio.run(work)
            return bench, True
        except (TargetError, KeyboardInterrupt) as error:
            cause = str(error) or "Interrupted."
    if not bench.results:
        raise click.ClickException(cause)
    click.echo(f"{cause} The figures cover the requests so far.", err=True)
    return bench, False


def _plot(played: "Bench", runs: Mapping[str, "Summary"], title: str, path: Path) -> None:
    from replay.plot import save_plot

    served = {name: run for name, run in runs.items() if run.requests}
    if not served:
        raise click.ClickException(f"No request was served, so {path} was not drawn.")
    try:
        save_plot(served, played.results, title, path)
    except OSError as error:
        raise click.ClickException(f"{path} cannot be written: {error.strerror}.") from None
