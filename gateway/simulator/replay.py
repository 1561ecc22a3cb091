"""Replays a trace by its timestamps against a fleet of simulated engines."""

from collections.abc import Callable
from dataclasses import dataclass

from gateway.simulator.ace_engine import AceEngine
from gateway.simulator.engine import Engine
from gateway.simulator.routers import ROUTERS, RoundRobin
from gateway.simulator.trace import Trace
from radix_cache import next_uses

MAX_ENGINES = 256
PROGRESS_REQUESTS = 256


@dataclass(frozen=True)
class Setup:
    capacity_tokens: int  # of each engine
    engines: int = 1
    policy: str = "adaptive"  # as in an ACE engine
    routing: str = "locality"
    host_tokens: int = 0  # of each engine
    ace_engines: bool = False  # they are AceEngines, and pull prefixes from each other

    def __post_init__(self) -> None:
        if not 1 <= self.engines <= MAX_ENGINES:
            raise ValueError(f"a fleet has 1 to {MAX_ENGINES} engines, not {self.engines}")
        if self.routing not in ROUTERS:
            raise ValueError(f"unknown routing {self.routing!r}: choose from {', '.join(ROUTERS)}")


@dataclass
class Served:
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / self.prompt_tokens if self.prompt_tokens else 0.0

    def add(self, prompt_tokens: int, cached_tokens: int) -> None:
        self.requests += 1
        self.prompt_tokens += prompt_tokens
        self.cached_tokens += cached_tokens


@dataclass(frozen=True)
class Outcome:
    total: Served
    engines: list[Served]

    @property
    def imbalance(self) -> float:
        """The busiest engine's request count, divided by the mean."""
        busiest = max(engine.requests for engine in self.engines)
        return busiest * len(self.engines) / self.total.requests if busiest else 1.0


def simulate(
    trace: Trace, setup: Setup, on_progress: Callable[[int], object] | None = None
) -> Outcome:
    """Calls `on_progress` periodically with the number of requests done. It may raise to stop."""
    requests = trace.requests
    kind = AceEngine if setup.ace_engines else Engine
    engines = [
        kind(setup.capacity_tokens, setup.host_tokens, trace.block_tokens, setup.policy)
        for _ in range(setup.engines)
    ]
    has_choice = len(engines) > 1 and len(requests) > 0
    router = (ROUTERS[setup.routing] if has_choice else RoundRobin)(trace, engines)
    pulls = has_choice and setup.ace_engines
    needs_future = setup.policy == "belady"
    future = next_uses([each.kept_blocks.tolist() for each in requests]) if needs_future else None
    outcome = Outcome(Served(), [Served() for _ in engines])
    for number, request in enumerate(requests):
        for engine in engines:
            engine.advance(request.at)
        pullable = max(each.cached_tokens(request) for each in engines) if pulls else 0
        chosen = router.choose(request, range(len(engines)), pullable)
        router.record(request, chosen)
        cached = engines[chosen].serve(request, pullable, future[number] if future else None)
        outcome.engines[chosen].add(request.prompt_tokens, cached)
        outcome.total.add(request.prompt_tokens, cached)
        done = number + 1
        if on_progress and (done % PROGRESS_REQUESTS == 0 or done == len(requests)):
            on_progress(done)
    return outcome
