"""Runs a trace through the gateway's queue and engines that take time, to find what users wait."""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import inf

from bus.cache import Flow
from gateway.queue import EndpointState, Scheduler, Turn, Usage, usable_tokens
from gateway.simulator.batching_engine import H100, BatchingEngine, Job, Slowness
from gateway.simulator.replay import Outcome, Served, Setup
from gateway.simulator.routers import ROUTERS, RoundRobin, StaticPrefixes
from gateway.simulator.sessions import ScriptedTurn, scripts
from gateway.simulator.trace import Request, Trace

MAX_AGENTS = 4096
AGENT_SECONDS = 3600.0
START_GAP_SECONDS = 0.5  # between the first requests of one engine's agents
MAX_START_SECONDS = 12.0  # more agents start closer together
PROGRESS_STEPS = 100


@dataclass(frozen=True)
class LoadOutcome(Outcome):
    """A turn that has no first token at the end counts in the waits, with its wait so far."""

    turns_per_hour: float
    ttft_p50_ms: float
    ttft_p99_ms: float
    ttft_max_ms: float
    still_waiting: int
    refused: int  # after max_queue_seconds without a place


def simulate_load(
    trace: Trace,
    setup: Setup,
    agents: int | None,
    *,
    queue: bool = True,
    seconds: float = AGENT_SECONDS,
    max_turns: float = inf,
    slowness: Slowness = H100,
    on_progress: Callable[[float], object] | None = None,
) -> LoadOutcome:
    """Runs this many of the trace's sessions at once, for `seconds` or until `max_turns`.

    With `agents` None, requests are sent at their timestamps instead.
    `on_progress` gets the share that is done, and may raise to stop.
    Raises TraceError if no prompt fits an engine, and ValueError for a setup that cannot run.
    """
    if setup.policy == "belady":
        raise ValueError("belady needs the order of requests, which is not known in advance here")
    if agents is not None and not 1 <= agents <= MAX_AGENTS:
        raise ValueError(f"a run has 1 to {MAX_AGENTS:,} agents, not {agents:,}")
    fleet = _Fleet(trace, setup, queue, slowness)
    if agents is None:
        first = trace.requests[0].at
        seconds = max(trace.requests[-1].at - first, 1.0)
        for request in trace.requests:
            fleet.call_at(request.at - first, partial(fleet.send, request, lambda: None))
    else:
        sessions = scripts(trace, setup.capacity_tokens)
        gap = min(START_GAP_SECONDS / setup.engines, MAX_START_SECONDS / agents)
        for number in range(agents):
            agent = _Agent(fleet, sessions)
            fleet.call_at(number * gap, agent.send_next)
    for step in range(1, PROGRESS_STEPS + 1):
        fleet.run_until(seconds * step / PROGRESS_STEPS, max_turns)
        if on_progress:
            on_progress(step / PROGRESS_STEPS)
    return fleet.outcome(fleet.now)


class _Agent:
    """Takes the next session whenever it has finished one."""

    def __init__(self, fleet: "_Fleet", sessions: Iterator[list[ScriptedTurn]]) -> None:
        self._fleet = fleet
        self._turns = (turn for session in sessions for turn in session)

    def send_next(self) -> None:
        fleet = self._fleet
        request, pause = next(self._turns)
        fleet.send(request, lambda: fleet.call_at(fleet.now + pause, self.send_next))


class _Fleet:
    """A gateway and its engines, on a simulated clock."""

    def __init__(self, trace: Trace, setup: Setup, queue: bool, slowness: Slowness) -> None:
        self.now = 0.0
        self._trace = trace
        self._events: list[tuple[float, int, Callable[[], None]]] = []  # a heap
        self._order = count()
        self._engines = [
            BatchingEngine(
                setup.capacity_tokens, setup.host_tokens, trace.block_tokens, setup.policy, slowness
            )
            for _ in range(setup.engines)
        ]
        self._stepping: set[int] = set()
        self._static = StaticPrefixes(trace)
        routing = ROUTERS[setup.routing] if setup.engines > 1 else RoundRobin
        self._router = routing(trace, self._engines)
        self._scheduler = Scheduler() if queue else None
        room = usable_tokens({"device": setup.capacity_tokens, "host": setup.host_tokens})
        self._endpoints = [EndpointState(str(number), room) for number in range(setup.engines)]
        if self._scheduler:
            self._scheduler.endpoints = {each.url: each for each in self._endpoints}
        self._open: dict[Turn, tuple[Job, Callable[[], None]]] = {}
        self._served = [Served() for _ in self._engines]
        self._total = Served()
        self._waits: list[float] = []
        self._refused = 0

    def call_at(self, at: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (at, next(self._order), action))

    def send(self, request: Request, on_end: Callable[[], None]) -> None:
        blocks = self._trace.whole_blocks(request).tolist()
        sizes = [self._trace.block_tokens] * len(blocks)
        static = self._static.blocks_in(blocks)
        turn = Turn(Flow(), blocks, sizes, request.prompt_tokens, self.now, static)
        self._open[turn] = Job(request, turn), on_end
        number = self._router.choose(request, range(len(self._engines)))
        scheduler, turn.endpoint = self._scheduler, str(number)
        if scheduler:
            scheduler.arrive(turn)
        if scheduler is None or scheduler.admits(turn, self.now):
            self._start(turn, number)
        else:
            turn.has_cache = 2 * self._engines[number].cached_tokens(request) > turn.tokens
            scheduler.enqueue(turn)
            self._schedule()

    def run_until(self, end: float, max_turns: float) -> None:
        while self._total.requests < max_turns:
            wake_at = self._scheduler.wake_at if self._scheduler else inf
            event_at = self._events[0][0] if self._events else inf
            self.now = min(wake_at, event_at, end)
            if self.now == event_at:
                heapq.heappop(self._events)[2]()
            elif self.now == wake_at:
                self._schedule()
            else:
                return

    def outcome(self, seconds: float) -> LoadOutcome:
        unfinished = [job for job, _ in self._open.values()]
        so_far = [(job.first_token_at or seconds) - job.turn.arrived_at for job in unfinished]
        waits = sorted(self._waits + so_far)
        return LoadOutcome(
            self._total,
            self._served,
            turns_per_hour=self._total.requests * 3600 / seconds,
            ttft_p50_ms=1000 * waits[len(waits) // 2],
            ttft_p99_ms=1000 * waits[len(waits) * 99 // 100],
            ttft_max_ms=1000 * waits[-1],
            still_waiting=sum(job.first_token_at is None for job in unfinished),
            refused=self._refused,
        )

    def _schedule(self) -> None:
        scheduler = self._scheduler
        while scheduler and (decision := scheduler.next(self._endpoints, self.now)):
            turn, numbers = decision.turn, [int(url) for url in decision.endpoints]
            if numbers:
                self._start(turn, self._router.choose(self._open[turn][0].request, numbers))
            else:
                scheduler.cancel(turn)
                self._refused += 1
                self._waits.append(self.now - turn.arrived_at)
                self._open.pop(turn)[1]()

    def _start(self, turn: Turn, number: int) -> None:
        job = self._open[turn][0]
        if self._scheduler:
            self._scheduler.start(turn, str(number), self.now)
        self._router.record(job.request, number)
        self._engines[number].add(job)
        if number not in self._stepping:
            self._stepping.add(number)
            self.call_at(self.now, partial(self._step, number))

    def _step(self, number: int) -> None:
        engine, scheduler = self._engines[number], self._scheduler
        prefilled, finished = engine.take_prefilled(), engine.take_finished(self.now)
        if scheduler:
            for job in prefilled:
                scheduler.first_token(job.turn, self.now)
        for job in finished:
            self._finish(job, number)
        if prefilled or finished:
            self._schedule()
        if engine.in_flight:
            self.call_at(engine.step(self.now), partial(self._step, number))
        else:
            self._stepping.remove(number)

    def _finish(self, job: Job, number: int) -> None:
        turn, request = job.turn, job.request
        assert job.first_token_at
        self._waits.append(job.first_token_at - turn.arrived_at)
        for served in (self._total, self._served[number]):
            served.add(request.prompt_tokens, job.cached_tokens)
        if self._scheduler:
            usage = Usage(request.prompt_tokens, job.cached_tokens, request.reply_tokens)
            self._scheduler.finish(turn, usage, self.now)
        self._open.pop(turn)[1]()
