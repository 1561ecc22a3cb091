"""The routing policies that the simulator can compare."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from gateway.routing.cost import Candidate, Demand, choose
from gateway.routing.index import Index
from gateway.routing.index.base import EndpointIndex
from gateway.simulator.batching_engine import BatchingEngine
from gateway.simulator.engine import Engine
from gateway.simulator.trace import Request, Trace, TraceError
from radix_cache import Prefix

# A prefix that this many different prompts extend is treated as a system prompt.
STATIC_BRANCHES = 8

Engines = Sequence[Engine] | Sequence[BatchingEngine]


class RoundRobin:
    def __init__(self, trace: Trace, engines: Engines) -> None:
        self._count = len(engines)
        self._last = -1

    def choose(self, request: Request, among: Sequence[int], pullable: int = 0) -> int:
        """The engine for a request, from among those with these numbers."""
        return min(among, key=lambda number: (number - self._last - 1) % self._count)

    def record(self, request: Request, chosen: int) -> None:
        """Notes that a request was sent."""
        self._last = chosen


class Recorded(RoundRobin):
    """Sends each request to the engine that really served it, if that is among the choices."""

    def __init__(self, trace: Trace, engines: Engines) -> None:
        super().__init__(trace, engines)
        recorded = dict.fromkeys(request.engine for request in trace.requests)
        if None in recorded:
            raise TraceError("recorded routing needs an `engine` on each line")
        self._numbers = {engine: number for number, engine in enumerate(recorded)}

    def choose(self, request: Request, among: Sequence[int], pullable: int = 0) -> int:
        number = self._numbers[request.engine]
        return number if number in among else super().choose(request, among)


class Locality:
    """The gateway's routing cost, with exact knowledge of each cache.

    A trace marks neither system prompts nor turns, so both are read from the shape of its ids.
    """

    def __init__(self, trace: Trace, engines: Engines) -> None:
        self._trace = trace
        self._engines = engines
        self._static = StaticPrefixes(trace)
        self._reply_tokens = fmean(request.reply_tokens for request in trace.requests)
        self._last_blocks: list[set[int]] = [set() for _ in engines]  # of each engine's prompts
        self._names = [str(number) for number in range(len(engines))]
        self._sent = Index()  # only for its count of recent requests
        self._sent.endpoints = {name: EndpointIndex(None) for name in self._names}
        self._routed = 0

    def choose(self, request: Request, among: Sequence[int], pullable: int = 0) -> int:
        prefix, whole = Prefix(request.blocks), self._trace.whole_blocks(request).tolist()
        recent, streak = self._sent.recent(self._names)
        candidates = []
        for number in among:
            engine = self._engines[number]
            held = engine.tree.match(prefix).length
            last_cached = whole[min(held, len(whole)) - 1] if held and whole else None
            candidates.append(
                Candidate(
                    seed=number,
                    cached_tokens=engine.tokens_in(held, request),
                    is_home=held < len(prefix) and last_cached in self._last_blocks[number],
                    in_flight=engine.in_flight,
                    queued_tokens=engine.queued_tokens,
                    recent=recent[number],
                    has_streak=number == streak,
                )
            )
        return among[choose(self._demand(request, pullable), candidates)]

    def record(self, request: Request, chosen: int) -> None:
        whole = self._trace.whole_blocks(request).tolist()
        self._routed += 1
        self._sent.endpoints[self._names[chosen]].recent.append(self._routed)
        self._last_blocks[chosen].difference_update(whole)
        self._last_blocks[chosen].update(whole[-1:])

    def _demand(self, request: Request, pullable: int) -> Demand:
        blocks = request.blocks.tolist()
        static = self._static.blocks_in(blocks)
        return Demand(
            request.prompt_tokens,
            static_tokens=min(static * self._trace.block_tokens, request.prompt_tokens),
            reply_tokens=self._reply_tokens,
            tie_breaker=blocks[min(static, len(blocks) - 1)] if blocks else self._routed,
            pullable_tokens=pullable,
        )


class StaticPrefixes:
    """The prefixes that at least STATIC_BRANCHES different whole blocks follow."""

    def __init__(self, trace: Trace) -> None:
        prompts = [trace.whole_blocks(request) for request in trace.requests]
        parents = np.concatenate([prompt[:-1] for prompt in prompts])
        children = np.concatenate([prompt[1:] for prompt in prompts])
        # An id stands for its whole prefix, so each child has one parent.
        _, firsts = np.unique(children, return_index=True)
        blocks, branches = np.unique(parents[firsts], return_counts=True)
        self._ends = set(blocks[branches >= STATIC_BRANCHES].tolist())

    def blocks_in(self, blocks: list[int]) -> int:
        """The length of a prompt's static prefix."""
        ends = (depth for depth, block in enumerate(blocks, 1) if block in self._ends)
        return max(ends, default=0)


ROUTERS: dict[str, type[Locality | RoundRobin]] = {
    "locality": Locality,
    "round_robin": RoundRobin,
    "recorded": Recorded,
}
