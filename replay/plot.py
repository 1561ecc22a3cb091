"""Summaries as a picture: time to first token and hit rate, by turn."""

from collections.abc import Iterable, Mapping
from math import nan
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from replay.summary import Summary


def save_plot(runs: Mapping[str, Summary], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 4), dpi=120, layout="constrained")
    figure.suptitle(title, parse_math=False)
    waits, hits = figure.add_subplot(121), figure.add_subplot(122)
    for name, run in runs.items():
        turns = [each.turn for each in run.by_turn]
        p50 = _points(each.ttft_p50_ms for each in run.by_turn)
        p99 = _points(each.ttft_p99_ms for each in run.by_turn)
        (line,) = waits.plot(turns, p50, marker="o")
        waits.vlines(turns, p50, p99, color=line.get_color(), alpha=0.4, linewidth=3)
        rates = _points(each.hit_rate for each in run.by_turn)
        hits.plot(turns, rates, marker="o", label=name or "measured")
    ceiling = _points(each.reuse_ceiling for each in run.by_turn)
    hits.plot(turns, ceiling, "k_--", markersize=12, linewidth=1, label="ceiling")

    waits.set(title="Time to first token: P50, and up to P99", yscale="log")
    waits.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    waits.yaxis.set_major_formatter("{x:,g} ms")
    waits.yaxis.set_minor_formatter(NullFormatter())
    hits.set(title="Prompt tokens reused", ylim=(-0.03, 1.03))
    hits.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (waits, hits):
        axes.set_xlabel("turn")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path)


def _points(values: Iterable[float | None]) -> list[float]:
    return [nan if value is None else value for value in values]
