"""Refuses JSON that is too deep or too intricate, in linear time and bounded memory."""

import numpy as np
from numpy.typing import NDArray

from gateway.errors import BadRequest

MAX_DEPTH = 128
MAX_CONTAINERS = 1_000_000

_SMALL = 4096  # below this, numpy's overhead is more than its gain
_SLAB = 1 << 18
_QUOTE, _BACKSLASH, _OPEN, _CLOSE = b'"\\{}'
_FOLD = 0x20  # setting this bit turns [ into {, and ] into }


def check_nesting(body: bytes, depth: int = 0) -> None:
    """`depth` is how many levels lie around this piece of a body."""
    if len(body) < _SMALL and depth + body.count(b"{") + body.count(b"[") <= MAX_DEPTH:
        return
    text = np.frombuffer(body, np.uint8)
    start = containers = quotes_before = 0
    while start < len(text):
        slab = text[start : start + _SLAB]
        folded = slab | _FOLD
        opens = folded == _OPEN
        if len(slab) == len(text) and depth + np.count_nonzero(opens) <= MAX_DEPTH:
            return
        quotes, ends_in_escape = _real_quotes(slab)
        brackets = np.flatnonzero(opens | (folded == _CLOSE))
        outside_strings = (np.searchsorted(quotes, brackets) + quotes_before) % 2 == 0
        opening = opens[brackets[outside_strings]]
        depths = depth + np.cumsum(np.where(opening, 1, -1))
        containers += int(np.count_nonzero(opening))
        if depths.max(initial=0) > MAX_DEPTH:
            raise too_deep()
        if containers > MAX_CONTAINERS:
            raise BadRequest(f"The body has more than {MAX_CONTAINERS:,} objects and arrays.")
        depth = int(depths[-1]) if len(depths) else depth
        quotes_before += len(quotes)
        start += len(slab) + ends_in_escape


def too_deep() -> BadRequest:
    return BadRequest(f"The body nests deeper than {MAX_DEPTH} levels. Flatten it.")


def _real_quotes(slab: NDArray[np.uint8]) -> tuple[NDArray[np.intp], bool]:
    """Where strings begin and end, and whether the byte after the slab is escaped."""
    is_quote = np.append(slab == _QUOTE, False)
    slashes = np.flatnonzero(slab == _BACKSLASH)
    # In a run of backslashes, every other one escapes the byte after it.
    begins_run = np.diff(slashes, prepend=-2) > 1
    run_starts = np.maximum.accumulate(slashes * begins_run)
    escaped = slashes[(slashes - run_starts) % 2 == 0] + 1
    is_quote[escaped] = False
    return np.flatnonzero(is_quote), bool(len(escaped) and escaped[-1] == len(slab))
