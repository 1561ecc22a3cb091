"""Components: what each kind of model layer needs in memory to resume from a prefix."""

from radix_cache.components.base import Component
from radix_cache.components.compressed import COMPRESSED, Compressed
from radix_cache.components.full import FULL, Full, Segments
from radix_cache.components.state import STATE, State
from radix_cache.components.window import WINDOW, Window

__all__ = [
    "COMPRESSED",
    "FULL",
    "STATE",
    "WINDOW",
    "Component",
    "Compressed",
    "Full",
    "Segments",
    "State",
    "Window",
]
