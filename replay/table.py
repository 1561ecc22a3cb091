"""Summaries as text, one beside another."""

from collections.abc import Callable, Mapping, Sequence

from replay.skills import MEANINGS
from replay.summary import LAST_TURN, Summary, TurnFigures


def milliseconds(value: float | None) -> str:
    return "-" if value is None else f"{value:,.1f} ms" if value < 100 else f"{value:,.0f} ms"


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def turn_label(turn: int) -> str:
    return f"{turn}+" if turn == LAST_TURN else str(turn)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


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


def as_table(runs: Mapping[str, Summary], title: str) -> str:
    """Formats runs side by side. A single run has the name ""."""
    whole = [[label, *map(cell, runs.values())] for label, cell in _ROWS.items()]
    meanings = [f"{name} {MEANINGS[name]}" for name in runs if name in MEANINGS]
    notes = [note for name, run in runs.items() for note in _notes(name, run)]
    parts = [
        "\n".join([title, *meanings]),
        _aligned([["", *runs], *whole] if any(runs) else whole),
        _by_turn(runs),
        "\n".join([f"{verdict(runs)}.", *notes]),
    ]
    return "\n\n".join(filter(None, parts))


def verdict(runs: Mapping[str, Summary]) -> str:
    """The finding in a line: the last run against the first, or a lone run against its ceiling."""
    (first_name, first), (name, last) = next(iter(runs.items())), list(runs.items())[-1]
    if not last.ttft_p50_ms:
        return "No request was served" + (f" with {name}" if name else "")
    if first.requests != last.requests:
        return f"{first_name} and {name} served different requests, so their times do not compare"
    if len(runs) > 1 and first.ttft_p50_ms:
        ratio = first.ttft_p50_ms / last.ttft_p50_ms
        times = f"{max(ratio, 1 / ratio):,.1f}"
        change = f"{times} times {'lower' if ratio > 1 else 'higher'} with {name} than"
        change = f"the same with {name} as" if times == "1.0" else change
        return f"P50 time to first token is {change} with {first_name}"
    if last.hit_rate is None:
        return f"P50 time to first token is {milliseconds(last.ttft_p50_ms)}"
    return (
        f"{percent(last.hit_rate)} of prompt tokens were reused, "
        f"against an estimated ceiling of {percent(last.reuse_ceiling)}"
    )


def _by_turn(runs: Mapping[str, Summary]) -> str:
    """Runs that are compared go without P99, so that the table fits 80 columns."""
    turns: dict[int, dict[str, TurnFigures]] = {}
    for name, run in runs.items():
        for figures in run.by_turn:
            turns.setdefault(figures.turn, {})[name] = figures
    if len(turns) < 2:
        return ""
    is_lone = len(runs) == 1
    waits_heads, hits_heads = (["P50", "P99"], ["measured"]) if is_lone else (runs, runs)
    counts, waits, hits = [["turn", "requests"]], [[*waits_heads]], [[*hits_heads, "ceiling"]]
    for turn, found in sorted(turns.items()):
        fullest = max(found.values(), key=lambda each: each.requests)
        cells = [found.get(name) for name in runs]
        p50s = [each.ttft_p50_ms if each else None for each in cells]
        rates = [each.hit_rate if each else None for each in cells]
        counts.append([turn_label(turn), f"{fullest.requests:,}"])
        waits.append([*map(milliseconds, [*p50s, fullest.ttft_p99_ms] if is_lone else p50s)])
        hits.append([*map(percent, [*rates, fullest.reuse_ceiling])])
    blocks = [
        _headed("", _aligned(counts)),
        _headed("first token" if is_lone else "first token, P50", _aligned(waits, str.rjust)),
        _headed("hit rate", _aligned(hits, str.rjust)),
    ]
    return "\n".join("  ".join(parts) for parts in zip(*blocks, strict=True))


def _headed(heading: str, block: str) -> list[str]:
    lines = block.splitlines()
    width = max(len(lines[0]), len(heading) + 2)
    top = f" {heading} ".center(width, "-") if heading else ""
    return [line.rjust(width) for line in [top, *lines]]


def _notes(name: str, run: Summary) -> list[str]:
    notes = [f"{count:,} failed: {error}" for error, count in run.errors.items()]
    if run.too_long:
        notes.append(f"Left out as too long for the model: {counted(run.too_long, 'prompt')}.")
    if run.requests and run.hit_rate is None:
        notes.append(
            "The server reported no cached_tokens. vLLM needs --enable-prompt-tokens-details, "
            "and SGLang --enable-cache-report."
        )
    return [f"{name}: {note}" if name else note for note in notes]


def _aligned(
    rows: Sequence[Sequence[str]], pad_first: Callable[[str, int], str] = str.ljust
) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([pad_first(label, first), *map(str.rjust, cells, widths)])
        for label, *cells in rows
    )
