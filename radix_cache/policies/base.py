"""The interface of an eviction policy other than LRU."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from radix_cache.keys import Prefix
from radix_cache.node import Node


@dataclass(slots=True)
class Visit:
    """One request's use of the tree, passed to the policy when the request ends."""

    prefix: Prefix
    prompt_length: int  # elements that it asked for; what follows them is its reply
    cached: int  # elements that it found
    arrived: float
    served: bool = False  # False if it only matched, then waited for room; the policy skips it
    reply_length: int = 0
    next_use: Sequence[int] | None = None


class Policy(ABC):
    """Chooses among the first component's leaves on the device that nothing locks or retains."""

    @abstractmethod
    def visit(self, visit: Visit, length: int, now: float) -> Sequence[tuple[int, object]]:
        """Learn from a request, and divide its path into parts, as (end, note) from the root
        down. The tree ends a node where each part does, and leaves the note on its nodes."""

    @abstractmethod
    def offer(self, leaf: Node) -> None:
        """This leaf may be evicted. Its `note` is None if no visit has covered it."""

    @abstractmethod
    def withdraw(self, node: Node) -> None:
        """This node may not be evicted, whether or not it was on offer."""

    @abstractmethod
    def victim(self, now: float) -> Node | None:
        """The leaf to evict next, of those on offer. None leaves the choice to LRU."""
