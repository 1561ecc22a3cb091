"""Sliding-window attention: a prefix needs the slots of its last `window` elements."""

from dataclasses import dataclass, field

from radix_cache.components.base import Component

WINDOW = "window"


@dataclass(frozen=True)
class Window(Component):
    window: int = field(kw_only=True)
    name: str = field(default=WINDOW, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window < 1:
            raise ValueError(f"a window spans at least one token, not {self.window}")

    def start(self, length: int) -> int:
        return max(0, length - self.window)
