"""The configuration of one engine's cache: its components, pool sizes and policies."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ace_kernels import PAGE_TOKENS
from radix_cache import FULL, STATE, WINDOW, Component, Compressed, Full, State, Window

SlotCounts = Mapping[str, int]  # by component; a slot is a token's KV, a group's, or a checkpoint

SLIDE_TOKENS = 128  # a request gives up the pages behind its window this many tokens at a time


def window_span(window: int, step_tokens: int) -> int:
    """The most tokens that one request has in the window pool, besides its leased window."""
    return window + PAGE_TOKENS + SLIDE_TOKENS + step_tokens


@dataclass(frozen=True)
class PagedWindow(Window):
    """A window that begins where a page does, since attention reads whole pages."""

    def start(self, length: int) -> int:
        return super().start(length) // PAGE_TOKENS * PAGE_TOKENS


@dataclass(frozen=True, slots=True)
class CacheConfig:
    device: SlotCounts
    window: int | None = None
    step_tokens: int = 256  # the longest chunk
    ratios: Mapping[str, int] = field(default_factory=dict)  # by compressed component
    host: SlotCounts = field(default_factory=dict)
    disk: SlotCounts = field(default_factory=dict)
    folder: Path | None = None  # of the disk tier
    identity: str = ""  # names the weights and KV format; KV moves only between equal identities
    eviction: str = "adaptive"
    pinned_share: float = 0.5
    protected_share: float = 0.25
    session_share: float = 0.5  # past it, the session that has been quiet longest ends
    peer_token: str = ""  # the bearer token for pulling prefixes from other engines

    @property
    def resumes_anywhere(self) -> bool:
        """Whether a cached prefix can be reused at any length, as under full attention alone."""
        return len(self.device) == 1

    def components(self) -> list[Component]:
        def lower(name: str) -> tuple[int, int]:
            return self.host.get(name, 0), self.disk.get(name, 0)

        host, disk = lower(FULL)
        components: list[Component] = [Full(self.device[FULL], host=host, disk=disk)]
        if self.window:
            host, disk = lower(WINDOW)
            components += [
                PagedWindow(self.device[WINDOW], host=host, disk=disk, window=self.window)
            ]
        if STATE in self.device:
            host, disk = lower(STATE)
            components += [State(self.device[STATE], host=host, disk=disk)]
        for name, ratio in self.ratios.items():
            host, disk = lower(name)
            components += [
                Compressed(self.device[name], name=name, host=host, disk=disk, ratio=ratio)
            ]
        return components
