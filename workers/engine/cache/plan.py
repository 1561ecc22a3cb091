"""The shape of one engine's cache: its components, their pools in each tier, and its policies."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from radix_cache import FULL, STATE, WINDOW, Component, Full, State, Window

SlotCounts = Mapping[str, int]  # by component; a slot is a token's KV, or one checkpoint


@dataclass(frozen=True, slots=True)
class Plan:
    device: SlotCounts
    window: int | None = None
    host: SlotCounts = field(default_factory=dict)
    disk: SlotCounts = field(default_factory=dict)
    folder: Path | None = None  # of the disk tier
    identity: str = ""  # of the weights and the KV format: rows move only where it is equal
    eviction: str = "adaptive"
    pinned_share: float = 0.5
    protected_share: float = 0.25
    peer_token: str = ""  # opens other engines, to pull prefixes from them

    def components(self) -> list[Component]:
        def tiers(name: str) -> tuple[int, int, int]:
            return self.device[name], self.host.get(name, 0), self.disk.get(name, 0)

        device, host, disk = tiers(FULL)
        components: list[Component] = [Full(device, host=host, disk=disk)]
        if self.window:
            device, host, disk = tiers(WINDOW)
            components.append(Window(device, host=host, disk=disk, window=self.window))
        if STATE in self.device:
            device, host, disk = tiers(STATE)
            components.append(State(device, host=host, disk=disk))
        return components
