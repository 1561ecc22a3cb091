"""Summaries as text, one beside another."""

from collections.abc import Callable, Mapping, Sequence

from replay.summary import LAST_TURN, Summary, TurnFigures


def milliseconds(value: float | None) -> str:
    return "-" if value is None else f"{value:,.1f} ms" if value < 100 else f"{value:,.0f} ms"


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def turn_label(turn: int) -> str:
    return f"{turn}+" if turn == LAST_TURN else str(turn)


_ROWS: dict[str, Callable[[Summary], str]] = {
    "requests served": lambda run: f"{run.requests:,}",
    "first token, P50": lambda run: milliseconds(run.ttft_p50_ms),
    "first token, P99": lambda run: milliseconds(run.ttft_p99_ms),
    "hit rate": lambda run: percent(run.hit_rate),
    "reuse ceiling": lambda run: percent(run.reuse_ceiling),
    "requests/s": lambda run: f"{run.requests_per_second:,.2f}",
    "prompt tokens/s": lambda run: f"{run.prompt_tokens_per_second:,.0f}",
    "output tokens/s": lambda run: f"{run.output_tokens_per_second:,.1f}",
}


def as_table(runs: Mapping[str, Summary]) -> str:
    """A lone run has the name ""."""
    whole = [[label, *map(cell, runs.values())] for label, cell in _ROWS.items()]
    parts = [_aligned([["", *runs], *whole] if any(runs) else whole), _aligned(_by_turn(runs))]
    notes = [note for name, run in runs.items() for note in _notes(name, run)]
    return "\n\n".join([*parts, "\n".join([*_speedups(runs), *notes])]).rstrip()


def _by_turn(runs: Mapping[str, Summary]) -> list[list[str]]:
    turns: dict[int, dict[str, TurnFigures]] = {}
    for name, run in runs.items():
        for figures in run.by_turn:
            turns.setdefault(figures.turn, {})[name] = figures
    heads = [f"{name} {what}".strip() for name in runs for what in ("P50", "P99", "hits")]
    rows = [["turn", "requests", *heads, "ceiling"]]
    for turn, found in sorted(turns.items()):
        *_, last = found.values()
        cells = [cell for name in runs for cell in _cells(found.get(name))]
        rows.append([turn_label(turn), f"{last.requests:,}", *cells, percent(last.reuse_ceiling)])
    return rows


def _cells(turn: TurnFigures | None) -> list[str]:
    if turn is None:
        return ["-"] * 3
    return [milliseconds(turn.ttft_p50_ms), milliseconds(turn.ttft_p99_ms), percent(turn.hit_rate)]


def _speedups(runs: Mapping[str, Summary]) -> list[str]:
    *others, (best, last) = runs.items()
    return [
        f"P50 time to first token, {name} ÷ {best}: {run.ttft_p50_ms / last.ttft_p50_ms:.2f}"
        for name, run in others
        if run.ttft_p50_ms and last.ttft_p50_ms
    ]


def _notes(name: str, run: Summary) -> list[str]:
    notes = [f"{count:,} failed: {error}" for error, count in run.errors.items()]
    if run.too_long:
        notes.append(f"{run.too_long:,} prompts were too long for the model, and are left out.")
    if run.requests and run.hit_rate is None:
        notes.append(
            "The server reported no cached_tokens. vLLM needs --enable-prompt-tokens-details, "
            "and SGLang --enable-cache-report."
        )
    return [f"{name}: {note}" if name else note for note in notes]


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in rows
    )
