"""Cuts a prompt into the stretches that its page draws: reused, lost, changed, repeated, new."""

from bisect import bisect_left

from bus.misses import MissEvidence, Span, SpanState
from fleet.misses.ruler import Ruler

_EDGE_TOKENS = 8  # a stretch must reach further than this into a message to be said to touch it


def spans_of(
    served: MissEvidence, ruler: Ruler, sent_before: int, stretches: dict[SpanState, int]
) -> list[Span]:
    """`stretches` are in the prompt's order. Whatever they leave is new."""
    knee, estimated_knee = ruler.tokens(sent_before), ruler.estimates[sent_before]

    def message_at(token: int) -> int:
        if token < knee:
            estimate = token * estimated_knee / knee
        else:
            share = (token - knee) / (ruler.total - knee or 1)
            estimate = estimated_knee + share * (ruler.estimates[-1] - estimated_knee)
        segment = bisect_left(ruler.estimates, estimate, 1, len(served.places))
        return served.places[segment - 1][0]

    spans, start = [], 0
    rest: dict[SpanState, int] = {"new": ruler.total}
    for state, wanted in (stretches | rest).items():
        if (tokens := min(wanted, ruler.total - start)) > 0:
            edge = min(_EDGE_TOKENS, tokens // 2)
            first, last = message_at(start + edge), message_at(start + tokens - edge)
            spans.append(Span(state, first, last, tokens))
            start += tokens
    return spans
