"""Turn a replay's results into figures: for the whole, and for each turn."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec import Struct, structs

from replay.ceiling import Reuse, ceilings
from replay.client import Result

LAST_TURN = 20  # later turns are counted with this one
MOST_ERRORS = 5


class Figures(Struct, frozen=True, kw_only=True):
    """Figures over the requests that were served. None means that there was nothing to measure."""

    requests: int
    ttft_p50_ms: float | None
    ttft_p99_ms: float | None
    prompt_tokens: int
    cached_tokens: int
    hit_rate: float | None  # cached ÷ prompt tokens, as the server reported them
    reuse_ceiling: float | None  # what a cache without limit could reuse, in characters


class TurnFigures(Figures, frozen=True, kw_only=True):
    turn: int


class Summary(Figures, frozen=True, kw_only=True):
    seconds: float
    requests_per_second: float
    prompt_tokens_per_second: float
    output_tokens_per_second: float
    too_long: int  # refused as longer than the model's window
    failed: int  # for any other cause
    errors: dict[str, int]  # the commonest causes
    by_turn: list[TurnFigures]


def summarize(results: Sequence[Result]) -> Summary:
    rows = _served(results)
    by_turn = defaultdict(list)
    for result, reuse in rows:
        by_turn[min(result.turn.number, LAST_TURN)].append((result, reuse))
    whole = _figures(rows)
    seconds = max(each.began + each.seconds for each in results) - min(e.began for e in results)
    errors = Counter(each.error for each in results if each.error and not each.too_long)
    return Summary(
        **structs.asdict(whole),
        seconds=seconds,
        requests_per_second=len(rows) / seconds,
        prompt_tokens_per_second=whole.prompt_tokens / seconds,
        output_tokens_per_second=sum(each.completion_tokens or 0 for each, _ in rows) / seconds,
        too_long=sum(each.too_long for each in results),
        failed=errors.total(),
        errors=dict(errors.most_common(MOST_ERRORS)),
        by_turn=[
            TurnFigures(turn=turn, **structs.asdict(_figures(by_turn[turn])))
            for turn in sorted(by_turn)
        ],
    )


def by_request(results: Sequence[Result], most_groups: int) -> dict[int, Figures]:
    """Served requests in groups as they were sent, each under the number of its first."""
    rows = _served(results)
    size = max(1, math.ceil(len(rows) / most_groups))
    return {at + 1: _figures(rows[at : at + size]) for at in range(0, len(rows), size)}


def _served(results: Sequence[Result]) -> list[tuple[Result, Reuse]]:
    served = sorted((each for each in results if not each.error), key=lambda each: each.began)
    return list(zip(served, ceilings([each.turn for each in served]), strict=True))


def _figures(rows: Sequence[tuple[Result, Reuse]]) -> Figures:
    waits = [1000 * result.first_token for result, _ in rows if result.first_token is not None]
    p50, p99 = np.percentile(waits, [50, 99]).tolist() if waits else (None, None)
    prompt = sum(result.prompt_tokens or 0 for result, _ in rows)
    # vLLM and SGLang leave the count out of a reply that reused nothing.
    cached = [result.cached_tokens for result, _ in rows if result.cached_tokens is not None]
    characters = sum(reuse.total for _, reuse in rows)
    return Figures(
        requests=len(rows),
        ttft_p50_ms=p50,
        ttft_p99_ms=p99,
        prompt_tokens=prompt,
        cached_tokens=sum(cached),
        hit_rate=sum(cached) / prompt if cached and prompt else None,
        reuse_ceiling=sum(reuse.reusable for _, reuse in rows) / characters if characters else None,
    )
