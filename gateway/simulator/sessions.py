"""Turns a trace into scripts for agents, which send each turn after the last is answered."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import count
from typing import NamedTuple

from gateway.simulator.trace import Request, Trace, TraceError

WINDOW_TOKENS = 131_072  # longer prompts are left out, as the simulated model would refuse them
MIN_TURNS = 5  # shorter sessions are left out, unless the trace has no others
# A recorded gap between two turns includes the first one's reply. These figures take it out.
RECORDED_TOKENS_PER_SECOND = 50
RECORDED_FIRST_TOKEN_SECONDS = 2.0
MIN_PAUSE_SECONDS = 0.2
MAX_PAUSE_SECONDS = 30.0

_ODD_CONSTANT = 0x1E3779B97F4A7C15


class ScriptedTurn(NamedTuple):
    request: Request
    pause: float  # seconds between its reply and the agent's next request


def scripts(trace: Trace, capacity_tokens: int) -> Iterator[list[ScriptedTurn]]:
    """The trace's sessions, repeated without end. Raises TraceError if none fits an engine."""
    window = min(WINDOW_TOKENS, capacity_tokens)
    sessions = _sessions(trace, window)
    if not sessions:
        raise TraceError(f"every prompt is longer than {window:,} tokens, and so fits no engine")
    return _repeated([each for each in sessions if len(each) >= MIN_TURNS] or sessions)


def _repeated(sessions: list[list[Request]]) -> Iterator[list[ScriptedTurn]]:
    """Each repetition has block ids of its own, so that it finds nothing of the last in a cache."""
    for repetition in count():
        salt = repetition * _ODD_CONSTANT % 2**63
        for session in sessions:
            yield [
                ScriptedTurn(request._replace(blocks=request.blocks ^ salt), _pause(request, after))
                for request, after in zip(session, [*session[1:], session[-1]], strict=True)
            ]


def _sessions(trace: Trace, window: int) -> list[list[Request]]:
    """A request that names no session joins the one whose last prompt it extends."""
    sessions: dict[Hashable, list[Request]] = defaultdict(list)
    by_last_block: dict[int, Hashable] = {}
    for number, request in enumerate(trace.requests):
        if request.prompt_tokens > window:
            continue
        name: Hashable = request.session
        if name is None:
            blocks = trace.whole_blocks(request).tolist()
            known = next(filter(by_last_block.__contains__, reversed(blocks)), None)
            name = (number,) if known is None else by_last_block.pop(known)
            by_last_block.update(dict.fromkeys(blocks[-1:], name))
        sessions[name].append(request)
    return list(sessions.values())


def _pause(request: Request, after: Request) -> float:
    answering = RECORDED_FIRST_TOKEN_SECONDS + request.reply_tokens / RECORDED_TOKENS_PER_SECOND
    if request.seconds is not None:
        answering = request.seconds
    return min(max(after.at - request.at - answering, MIN_PAUSE_SECONDS), MAX_PAUSE_SECONDS)
