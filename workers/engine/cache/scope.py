"""How much of a request may be reused, kept and protected: its directive, in tokens."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from bus.engine import CacheDirective, Hold
from radix_cache import Prefix

Tokens = NDArray[np.int32]
MarkDepths = tuple[tuple[int, int], ...]  # each mark's hash and depth


@dataclass(frozen=True, slots=True)
class Scope:
    """The default reuses and keeps nothing."""

    namespace: str = ""
    limit: int = 0  # tokens past this depth are neither reused nor kept
    protect: int = 0  # protect the tokens up to this depth, once they recur
    marks: MarkDepths = ()
    request_id: str = ""
    header: int = sys.maxsize  # where the generation header begins
    session: Hold | None = None
    pin: Hold | None = None
    pull_from: str = ""
    most_cached: int = sys.maxsize  # reuse past this is another engine's prefill, and no hit

    @classmethod
    def of(
        cls, directive: CacheDirective | None, mark_depths: Sequence[int], header: int = sys.maxsize
    ) -> Self:
        if directive is None or directive.reuse_marks == 0:
            return cls()

        def depth(marks: int) -> int:
            return max(mark_depths[: max(0, marks)], default=0)

        reuse, most_cached = directive.reuse_marks, directive.most_cached
        if directive.pin and reuse is None:
            reuse = len(directive.marks) or None
        hashes = (mark.hash for mark in directive.marks)
        return cls(
            namespace=f"{directive.namespace.encode().hex()}:{directive.tenant}",
            limit=sys.maxsize if reuse is None else depth(reuse),
            protect=depth(directive.protect_marks),
            marks=tuple(zip(hashes, mark_depths, strict=True))[:reuse],
            request_id=directive.request_id,
            header=header,
            session=directive.session,
            pin=directive.pin,
            pull_from=directive.pull_from,
            most_cached=sys.maxsize if most_cached is None else max(0, most_cached),
        )

    def prefix(self, tokens: Tokens) -> Prefix:
        """As much of `tokens` as may be reused and kept."""
        return Prefix(tokens[: self.limit], self.namespace)


def tenant_of(namespace: str) -> str:
    """A namespace carries its tenant's name, so that no table of them has to be kept."""
    return namespace.partition(":")[2]


def tokens_of(prefix: Prefix) -> Tokens:
    return np.frombuffer(prefix.packed, np.int64, len(prefix)).astype(np.int32)
