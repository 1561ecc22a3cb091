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
class ReuseLimits:
    """What one request may reuse and keep. The default is nothing."""

    namespace: str = ""
    limit: int = 0  # tokens past this depth are neither reused nor kept
    protect: int = 0  # protect the tokens up to this depth, once they recur
    marks: MarkDepths = ()
    request_id: str = ""
    header: int = sys.maxsize  # where the generation header begins
    settled: int = 0  # where the template will start to drop thoughts, at the next question
    session: Hold | None = None
    pin: Hold | None = None
    pull_from: str = ""
    # Caps `cached_tokens`: what a prefill engine just computed is no hit.
    max_cached: int = sys.maxsize

    @classmethod
    def of(
        cls,
        directive: CacheDirective | None,
        mark_depths: Sequence[int],
        header: int = sys.maxsize,
        settled: int = 0,
    ) -> Self:
        if directive is None or directive.reuse_marks == 0:
            return cls()

        def depth(marks: int) -> int:
            return max(mark_depths[: max(0, marks)], default=0)

        reuse_marks, max_cached = directive.reuse_marks, directive.most_cached
        if directive.pin and reuse_marks is None:
            reuse_marks = len(directive.marks) or None
        hashes = (mark.hash for mark in directive.marks)
        return cls(
            namespace=f"{directive.namespace.encode().hex()}:{directive.tenant}",
            limit=sys.maxsize if reuse_marks is None else depth(reuse_marks),
            protect=depth(directive.protect_marks),
            marks=tuple(zip(hashes, mark_depths, strict=True))[:reuse_marks],
            request_id=directive.request_id,
            header=header,
            settled=settled,
            session=directive.session,
            pin=directive.pin,
            pull_from=directive.pull_from,
            max_cached=sys.maxsize if max_cached is None else max(0, max_cached),
        )

    def prefix(self, tokens: Tokens) -> Prefix:
        """As much of `tokens` as may be reused and kept."""
        return Prefix(tokens[: self.limit], self.namespace)


def tenant_of(namespace: str) -> str:
    """A namespace carries its tenant's name, so that no table of them has to be kept."""
    return namespace.partition(":")[2]


def tokens_of(prefix: Prefix) -> Tokens:
    return np.frombuffer(prefix.packed, np.int64, len(prefix)).astype(np.int32)
