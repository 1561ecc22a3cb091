"""Finds where a prompt changed, from the hashes of its lines and those of earlier prompts."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby
from math import inf
from typing import NamedTuple

from bus.engine import TOOLS
from bus.misses import Change, ChangeKind, Line, MissEvidence
from fleet.misses.lru import LruMap
from gateway.prompt.segments import BYTES_PER_TOKEN, MESSAGE_TOKENS

MAX_LINE_KEYS = 80_000  # a line takes two keys
# A shorter run of repeated lines is a stock phrase, which any two prompts may share.
MIN_RUN_TOKENS = 32


class LineMatch(NamedTuple):
    line: Line
    earlier_message: int | None  # the message that last held this line; None if it is new
    in_place: bool  # it was at this position, after the same segments


class Comparison(NamedTuple):
    """How the part of a prompt after its known segments compares, in estimated tokens."""

    unchanged_tokens: int = 0  # a shared prefix that is shorter than a segment
    changed_tokens: int = 0
    change: Change | None = None


class LineHistory:
    def __init__(self) -> None:
        self._messages: LruMap[int] = LruMap(MAX_LINE_KEYS)

    def match(self, served: MissEvidence, hashes: Sequence[int], known: int) -> list[LineMatch]:
        """Remembers the prompt's lines. Returns those past its first `known` segments."""
        if not served.lines:
            return []
        ends = [(message, inf if offset is None else offset) for message, offset in served.places]
        matches, items, forgotten = [], [], False
        for line in served.lines:
            before = bisect_right(ends, (line.message, line.start))
            parent = hashes[before - 1] if before else served.arguments
            place = hash((line.hash, parent, line.start))
            items += [(place, line.message), (line.hash, line.message)]
            if before >= known:
                in_place = self._messages.get(place) is not None
                forgotten |= in_place and before > known  # lines may outlast their segments
                matches.append(LineMatch(line, self._messages.get(line.hash), in_place))
        self._messages.update(items)
        return [] if forgotten else matches


def compare(matches: Sequence[LineMatch]) -> Comparison:
    first = next((n for n, each in enumerate(matches) if not each.in_place), len(matches))
    unchanged, rest = _tokens(matches[:first]), matches[first:]
    runs = list(_repeated_runs(rest))
    if not runs:
        return Comparison(unchanged)
    changed, resumes = rest[: runs[0][0]], rest[runs[0][0]]
    begins = rest[0].line
    end = max(
        (_end(each.line) for each in changed if each.line.message == begins.message),
        default=begins.start,
    )
    change = Change(
        kind=_kind(rest, changed, resumes),
        message=begins.message,
        start=begins.start,
        end=end,
        repeated_tokens=sum(tokens for _, tokens in runs),
    )
    return Comparison(unchanged, _tokens(changed), change)


def _repeated_runs(matches: Sequence[LineMatch]) -> Iterator[tuple[int, int]]:
    """Where each run of lines that were sent before begins, and its tokens."""
    start = 0
    for is_new, group in groupby(matches, lambda each: each.earlier_message is None):
        run = list(group)
        if not is_new and (tokens := _tokens(run)) >= MIN_RUN_TOKENS:
            yield start, tokens
        start += len(run)


def _kind(
    rest: Sequence[LineMatch], changed: Sequence[LineMatch], resumes: LineMatch
) -> ChangeKind:
    if rest[0].line.message == TOOLS:
        tools = [each for each in rest if each.line.message == TOOLS]
        known = all(each.earlier_message == TOOLS for each in tools)
        return "tools_reordered" if known else "tools_changed"
    if resumes.line.start == 0 and (resumes.earlier_message or 0) > resumes.line.message:
        return "history_trimmed"
    if changed and changed[0].line.volatile:
        return "time_or_id"
    return "edited"


def _end(line: Line) -> int:
    return line.start + (1 if line.message == TOOLS else line.length)


def _tokens(matches: Sequence[LineMatch]) -> int:
    size = sum(each.line.size + 1 for each in matches)
    messages = sum(each.line.start == 0 for each in matches)
    return size // BYTES_PER_TOKEN + MESSAGE_TOKENS * messages
