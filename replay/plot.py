"""A replay as a picture: time to first token and hit rate, by turn or else by request."""

from collections.abc import Iterable, Mapping, Sequence
from math import isnan, nan
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter

from replay.client import Result
from replay.skills import MEANINGS
from replay.summary import Figures, Summary, by_request
from replay.table import counted, milliseconds, percent, turn_label, verdict

Curve = Mapping[int, Figures]  # by turn, or by request

_MOST_POINTS = 24
_WIDEST_LINEAR_RANGE = 25  # the longest wait ÷ the shortest

_TEXT, _MUTED, _LINE, _ACCENT = "#1a1b22", "#5f6170", "#e4e4ea", "#5558e0"  # the console's
_MARKS = {"off": ("#858897", "s"), "static": ("#d9730d", "^")}  # apart in grey print too
_STYLE: dict[Any, object] = {
    "axes.edgecolor": _LINE,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.labelcolor": _MUTED,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "grid.color": _LINE,
    "legend.frameon": False,
    "lines.markersize": 4.5,
    "text.color": _TEXT,
    "text.parse_math": False,
    "xtick.color": _MUTED,
    "ytick.color": _MUTED,
    "ytick.left": False,
}


@rc_context(_STYLE)
def save_plot(
    runs: Mapping[str, Summary], results: Mapping[str, Sequence[Result]], title: str, path: Path
) -> None:
    """Draws the runs into an image file. Every run must have served a request."""
    has_turns = any(len(run.by_turn) > 1 for run in runs.values())
    curves: dict[str, Curve] = {
        name: {each.turn: each for each in run.by_turn}
        if has_turns
        else by_request(results[name], _MOST_POINTS)
        for name, run in runs.items()
    }
    if unserved := sum(run.failed + run.too_long for run in runs.values()):
        title += f". Left out: {counted(unserved, 'request')} that failed or did not fit"
    figure = Figure(figsize=(11, 5.6), dpi=150)
    figure.set_layout_engine("constrained", rect=(0.01, 0.01, 0.98, 0.83), wspace=0.06)
    figure.text(0.015, 0.935, verdict(runs), size=14, weight="bold")
    figure.text(0.015, 0.885, title, color=_MUTED)
    waits, hits = figure.add_subplot(121), figure.add_subplot(122)
    _draw_waits(waits, runs, curves)
    _draw_hits(hits, runs, curves)
    for axes in (waits, hits):
        axes.set_xlabel("turn of the conversation" if has_turns else "request, in the order sent")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        if has_turns:
            axes.xaxis.set_major_formatter(FuncFormatter(lambda turn, _: turn_label(round(turn))))
        axes.legend(loc="upper left", bbox_to_anchor=(-0.02, -0.16))
    figure.savefig(path)


def _draw_waits(axes: Axes, runs: Mapping[str, Summary], curves: Mapping[str, Curve]) -> None:
    drawn: list[float] = []
    for name, curve in curves.items():
        colour, marker = _MARKS.get(name, (_ACCENT, "o"))
        p50 = _points(each.ttft_p50_ms for each in curve.values())
        p99 = _points(each.ttft_p99_ms for each in curve.values())
        run = runs[name]
        label = f"P50 {milliseconds(run.ttft_p50_ms)}, P99 {milliseconds(run.ttft_p99_ms)}"
        axes.plot(list(curve), p50, color=colour, marker=marker, label=_named(name, label))
        axes.fill_between(list(curve), p50, p99, color=colour, alpha=0.15, linewidth=0)
        drawn += (wait for wait in p50 + p99 if not isnan(wait))
    title = "Time to first token"
    if any(each.requests > 1 for curve in curves.values() for each in curve.values()):
        title += ": P50, shaded up to P99"
    if drawn and max(drawn) > _WIDEST_LINEAR_RANGE * min(drawn):
        title += " (log scale)"
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter("{x:,g} ms")
    axes.set_title(title)


def _draw_hits(axes: Axes, runs: Mapping[str, Summary], curves: Mapping[str, Curve]) -> None:
    for name, curve in curves.items():
        colour, marker = _MARKS.get(name, (_ACCENT, "o"))
        rate = runs[name].hit_rate
        label = "not reported by the server" if rate is None else percent(rate)
        label += f" ({MEANINGS[name]})" if name in MEANINGS else ""
        # vLLM and SGLang report no count for a request that reused nothing.
        rates = [nan if rate is None else each.hit_rate or 0 for each in curve.values()]
        axes.plot(
            list(curve), rates, color=colour, marker=marker, label=f"{name or 'measured'}: {label}"
        )
    fullest = max(runs, key=lambda name: runs[name].requests)
    axes.plot(
        list(curves[fullest]),
        _points(each.reuse_ceiling for each in curves[fullest].values()),
        color=_TEXT,
        linestyle=(0, (3, 3)),
        linewidth=1,
        label=f"ceiling: {percent(runs[fullest].reuse_ceiling)} (a cache without limit)",
    )
    axes.set(title="Prompt tokens reused", ylim=(-0.03, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _named(name: str, label: str) -> str:
    return f"{name}: {label}" if name else label


def _points(values: Iterable[float | None]) -> list[float]:
    return [nan if value is None else value for value in values]
