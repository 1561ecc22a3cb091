"""Finds where a prompt changed, from the hashes of its lines and those of earlier prompts."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from math import inf
from typing import NamedTuple

from msgspec import Struct, field

from bus.engine import TOOLS
from bus.misses import Change, ChangeKind, Line, MissEvidence
from fleet.misses.lru import LruMap
from gateway.prompt.segments import BYTES_PER_TOKEN, MESSAGE_TOKENS

MAX_LINE_KEYS = 80_000  # a line takes two keys, or four if it holds a time or an id
# A shorter run of repeated lines is a stock phrase, which any two prompts may share.
MIN_RUN_TOKENS = 32
# After a line that differs only in a time or an id, a run counts if it is this much of the prompt.
MIN_SHORT_RUN_TOKENS = 2
MIN_SHORT_RUN_SHARE = 0.1


class LineMatch(NamedTuple):
    line: Line
    earlier_message: int | None  # the message that last held this line; None if it is new
    in_place: bool  # it was at this position, after the same segments
    same_frame: bool = False  # so was the text around its times and ids
    same_values: bool = False  # so were its times and ids


class Comparison(NamedTuple):
    """How the part of a prompt after its known segments compares, in estimated tokens."""

    unchanged_tokens: int = 0  # a shared prefix that is shorter than a segment
    changed_tokens: int = 0
    change: Change | None = None
    same_opening: bool = False  # it begins as an earlier prompt did, but for a time or an id


class LineHistory(Struct):
    messages: LruMap[int] = field(default_factory=lambda: LruMap(MAX_LINE_KEYS))

    def match(self, served: MissEvidence, hashes: Sequence[int], known: int) -> list[LineMatch]:
        """Remembers the prompt's lines. Returns those past its first `known` segments."""
        if not served.lines:
            return []
        ends = [(message, inf if offset is None else offset) for message, offset in served.places]
        matches, forgotten = [], False
        items: list[tuple[int, int]] = []
        for line in served.lines:
            before = bisect_right(ends, (line.message, line.start))
            parent = hashes[before - 1] if before else served.arguments
            parts = (line.hash, line.frame_hash, line.values_hash)
            places = [hash((part, parent, line.start)) for part in parts if part]
            items += [(key, line.message) for key in (*places, line.hash)]
            if before >= known:
                found = [self.messages.get(place) is not None for place in places]
                match = LineMatch(line, self.messages.get(line.hash), *found)
                forgotten |= match.in_place and before > known  # lines may outlast their segments
                matches.append(match)
        self.messages.update(items)
        return [] if forgotten else matches


def compare(matches: Sequence[LineMatch], prompt_tokens: int) -> Comparison:
    first = next((n for n, each in enumerate(matches) if not each.in_place), len(matches))
    unchanged, rest = _tokens(matches[:first]), matches[first:]
    runs = list(_repeated_runs(rest))
    if not runs:
        retimed = bool(rest) and rest[0].same_frame
        return _short_run(unchanged, rest, prompt_tokens) if retimed else Comparison(unchanged)
    changed, resumes = rest[: runs[0][0]], rest[runs[0][0]]
    repeated = sum(tokens for _, tokens in runs)
    change = _change(_kind(rest, changed, resumes), rest, changed, repeated)
    return Comparison(unchanged, _tokens(changed), change)


def _short_run(unchanged: int, rest: Sequence[LineMatch], prompt_tokens: int) -> Comparison:
    """For lines of which the first differs from an earlier prompt's only in a time or an id."""
    also = takewhile(lambda each: each.line.volatile and each.earlier_message is None, rest[1:])
    changed = [rest[0], *also]
    following = list(takewhile(lambda each: each.earlier_message is not None, rest[len(changed) :]))
    within_line = 0 if changed[1:] else rest[0].line.size_after // BYTES_PER_TOKEN
    repeated = within_line + _tokens(following)
    if repeated < max(MIN_SHORT_RUN_TOKENS, MIN_SHORT_RUN_SHARE * prompt_tokens):
        return Comparison(unchanged, same_opening=True)
    change = _change("time_or_id", rest, changed, repeated)
    return Comparison(unchanged, _tokens(changed) - within_line, change)


def _change(
    kind: ChangeKind, rest: Sequence[LineMatch], changed: Sequence[LineMatch], repeated_tokens: int
) -> Change:
    begins = rest[0].line
    ends = (_end(each.line) for each in changed if each.line.message == begins.message)
    return Change(
        kind=kind,
        message=begins.message,
        start=begins.start,
        end=max(ends, default=begins.start),
        repeated_tokens=repeated_tokens,
    )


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
        first = changed[0]
        return "edited" if first.same_values and not first.same_frame else "time_or_id"
    return "edited"


def _end(line: Line) -> int:
    return line.start + (1 if line.message == TOOLS else line.length)


def _tokens(matches: Sequence[LineMatch]) -> int:
    size = sum(each.line.size + 1 for each in matches)
    messages = sum(each.line.start == 0 for each in matches)
    return size // BYTES_PER_TOKEN + MESSAGE_TOKENS * messages
