"""Splits a prompt into the spans that its page draws: reused, lost, changed, repeated, new."""

from bisect import bisect_left

from bus.misses import MissEvidence, Span, SpanState
from fleet.misses.token_scale import TokenScale

_EDGE_TOKENS = 8  # a span that reaches less far into a message is not counted as part of it


def spans_of(
    served: MissEvidence, scale: TokenScale, sent_before: int, lengths: dict[SpanState, int]
) -> list[Span]:
    """`lengths` gives each state's tokens, in prompt order. The remaining tokens are new."""
    boundary, estimated_boundary = scale.tokens(sent_before), scale.estimates[sent_before]

    def message_at(token: int) -> int:
        if token < boundary:
            estimate = token * estimated_boundary / boundary
        else:
            share = (token - boundary) / (scale.total - boundary or 1)
            estimate = estimated_boundary + share * (scale.estimates[-1] - estimated_boundary)
        segment = bisect_left(scale.estimates, estimate, 1, len(served.places))
        return served.places[segment - 1][0]

    spans, start = [], 0
    rest: dict[SpanState, int] = {"new": scale.total}
    for state, wanted in (lengths | rest).items():
        tokens = min(wanted, scale.total - start)
        if tokens > 0:
            edge = min(_EDGE_TOKENS, tokens // 2)
            first, last = message_at(start + edge), message_at(start + tokens - edge)
            spans.append(Span(state, first, last, tokens))
            start += tokens
    return spans
