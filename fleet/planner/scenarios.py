"""A fleet, the same fleet with one thing added, and how many agents each of them carries."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

from msgspec import Struct

from gateway.simulator import LoadOutcome, Setup, Trace, TraceError, simulate_load
from gateway.simulator.batching_engine import Slowness
from gateway.simulator.replay import MAX_ENGINES

HOST_TIER_MULTIPLE = 4  # of the device's cache
MAX_AGENTS_PER_ENGINE = 128
# A larger fleet is taken to carry as many more as it has engines, to keep a search short.
MAX_SIMULATED_ENGINES = 2
_TURNS_PER_ENGINE, _TURNS_PER_AGENT = 1000, 10  # a run ends after their sum, or after an hour
_PRECISION = 0.1

Change = Literal["none", "one_more_engine", "host_tier", "double_cache"]


class Scenario(Struct, frozen=True, tag=True):
    """It is stored as JSON, so add fields but never rename them. Sizes are of each engine."""

    change: Change
    engines: int
    capacity_tokens: int
    host_tokens: int
    hit_rate: float
    agents: int | None = None
    turns_per_hour: float | None = None  # with that many agents
    ttft_p99_ms: float | None = None


class Carried(NamedTuple):
    agents: int
    turns_per_hour: float | None = None
    ttft_p99_ms: float | None = None


def changes_to(base: Setup) -> dict[Change, Setup]:
    larger_host = base.host_tokens + HOST_TIER_MULTIPLE * base.capacity_tokens
    return {
        "none": base,
        "one_more_engine": replace(base, engines=min(base.engines + 1, MAX_ENGINES)),
        "host_tier": replace(base, host_tokens=larger_host),
        "double_cache": replace(base, capacity_tokens=2 * base.capacity_tokens),
    }


class AgentSearch:
    """Finds the most agents for which 99% of turns get their first token within a limit."""

    def __init__(
        self,
        trace: Trace,
        ttft_limit_seconds: float,
        slowness: Slowness,
        heartbeat: Callable[[], None],
    ) -> None:
        self._trace = trace
        self._limit_ms = 1000 * ttft_limit_seconds
        self._slowness = slowness
        self._heartbeat = heartbeat
        self._runs: dict[tuple[Setup, int], LoadOutcome] = {}
        self._agents_per_engine = 4.0  # where a search begins: at the last one's result

    def carried(self, setup: Setup) -> Carried | None:
        """None if no prompt fits the fleet's engines."""
        simulated = replace(setup, engines=min(setup.engines, MAX_SIMULATED_ENGINES))
        try:
            agents = self._most_agents(simulated)
        except TraceError:
            return None
        if not agents:
            return Carried(0)
        self._agents_per_engine = agents / simulated.engines
        run, scale = self._run(simulated, agents), setup.engines / simulated.engines
        return Carried(int(scale * agents), scale * run.turns_per_hour, run.ttft_p99_ms)

    def _most_agents(self, setup: Setup) -> int:
        most = MAX_AGENTS_PER_ENGINE * setup.engines
        carried, too_many = 0, most + 1
        agents = max(1, int(self._agents_per_engine * setup.engines))
        while too_many - carried > max(1, _PRECISION * carried):
            if self._run(setup, agents).ttft_p99_ms <= self._limit_ms:
                carried = agents
            else:
                too_many = agents
            agents = min(2 * agents, most) if too_many > most else (carried + too_many) // 2
        return carried

    def _run(self, setup: Setup, agents: int) -> LoadOutcome:
        if (key := (setup, agents)) not in self._runs:
            self._runs[key] = simulate_load(
                self._trace,
                setup,
                agents,
                max_turns=_TURNS_PER_ENGINE * setup.engines + _TURNS_PER_AGENT * agents,
                slowness=self._slowness,
                on_progress=lambda share: self._heartbeat(),
            )
        return self._runs[key]
