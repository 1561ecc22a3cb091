"""Which runs a benchmark makes: one as given, or one for each setting of the skills."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from replay.client import Result, Target
from replay.run import LoadProfile, replay
from replay.skills import temporary_keys
from replay.summary import Summary, summarize
from replay.workload import Conversation


@dataclass(frozen=True, slots=True)
class Bench:
    """A benchmark. It keeps results as they come, so an interrupted run can be reported."""

    conversations: Sequence[Conversation]
    load: LoadProfile = field(default_factory=LoadProfile)
    on_request: Callable[[], None] = lambda: None
    results: dict[str, list[Result]] = field(default_factory=dict)

    async def run(self, target: Target, name: str = "") -> None:
        def keep(result: Result) -> None:
            self.results.setdefault(name, []).append(result)
            self.on_request()

        await replay(self.conversations, target, self.load, keep)

    async def compare_skills(self, target: Target, control: str, token: str, tenant: str) -> None:
        async with temporary_keys(control, token, tenant) as keys:
            for name, key in keys.items():
                await self.run(cold(replace(target, key=key)), name)

    def summaries(self) -> dict[str, Summary]:
        return {name: summarize(results) for name, results in self.results.items()}


def cold(target: Target) -> Target:
    """The same server with nothing cached: a new salt shares nothing with earlier requests."""
    return replace(target, extra={**target.extra, "cache_salt": secrets.token_hex(8)})
