"""Notices an endpoint that keeps being asked for prefixes that it has evicted."""

from collections import deque
from dataclasses import dataclass

from msgspec import Struct

WINDOW_SECONDS = 300
LEAST_REQUESTS = 3
LEAST_SHARE = 0.1  # of the prompt tokens that the endpoint was sent
_STEP_SECONDS = 10


class Thrash(Struct, frozen=True, kw_only=True):
    """Over the last `seconds`."""

    seconds: int = WINDOW_SECONDS
    requests: int  # that missed because of its evictions
    lost_tokens: int
    prompt_tokens: int


@dataclass(slots=True)
class _Step:
    start: float
    requests: int = 0
    lost_tokens: int = 0
    prompt_tokens: int = 0


class ThrashWatch:
    def __init__(self) -> None:
        self._steps: dict[str, deque[_Step]] = {}
        self._flushed_at: dict[str, float] = {}

    def flushed(self, url: str, at: float) -> None:
        self._flushed_at[url] = at

    def served(self, url: str, at: float, prompt_tokens: int) -> None:
        self._step(url, at).prompt_tokens += prompt_tokens

    def missed(self, url: str, at: float, lost_tokens: int, idle_seconds: float) -> None:
        if at - idle_seconds <= self._flushed_at.get(url, 0.0):
            return  # a larger cache would not have kept it
        step = self._step(url, at)
        step.requests += 1
        step.lost_tokens += lost_tokens

    def warnings(self, now: float) -> dict[str, Thrash]:
        found = {}
        for url, steps in list(self._steps.items()):
            while steps and steps[0].start < now - WINDOW_SECONDS:
                steps.popleft()
            if not steps:
                del self._steps[url]
            requests = sum(step.requests for step in steps)
            lost = sum(step.lost_tokens for step in steps)
            sent = max(lost, sum(step.prompt_tokens for step in steps))
            if requests >= LEAST_REQUESTS and lost >= LEAST_SHARE * sent:
                found[url] = Thrash(requests=requests, lost_tokens=lost, prompt_tokens=sent)
        return found

    def _step(self, url: str, at: float) -> _Step:
        steps = self._steps.setdefault(url, deque())
        if not steps or at >= steps[-1].start + _STEP_SECONDS:
            steps.append(_Step(at))
        return steps[-1]
