"""Which recent requests ran through which nodes of one tree."""

from collections import deque
from collections.abc import Mapping

from bus.cache import Node, TreeReport

REQUESTS_KEPT = 2_000


class RequestsByNode:
    """Each request is stored under its last node. A split leaves that node's id on the lower
    half, so the id stays valid. An evicted node's requests pass to its nearest ancestor."""

    def __init__(self) -> None:
        self._ends: deque[tuple[str, int]] = deque(maxlen=REQUESTS_KEPT)
        self._evicted_parent: dict[int, int | None] = {}  # an evicted node's parent

    def apply(self, report: TreeReport) -> None:
        self._ends.extend(report.requests)
        self._evicted_parent |= {
            each.node_id: each.parent for each in report.events if each.kind == "evict"
        }
        if len(self._evicted_parent) > 4 * REQUESTS_KEPT:
            ends = [
                (request, end)
                for request, at in self._ends
                if (end := self._surviving_ancestor(at))
            ]
            self._ends, self._evicted_parent = deque(ends, maxlen=REQUESTS_KEPT), {}

    def through(self, node_id: int, nodes: Mapping[int, Node], limit: int) -> list[str]:
        """The ids of the requests that ran through a node, newest first."""
        passes: dict[int | None, bool] = {None: False, node_id: True}
        found: dict[str, None] = {}
        for request, end in reversed(self._ends):
            at, path = self._surviving_ancestor(end), []
            while at not in passes:
                path.append(at)
                at = nodes[at].parent if at is not None and at in nodes else None
            passes |= dict.fromkeys(path, passes[at])
            if passes[at]:
                found[request] = None
            if len(found) == limit:
                break
        return list(found)

    def _surviving_ancestor(self, node_id: int | None) -> int | None:
        while node_id in self._evicted_parent:
            node_id = self._evicted_parent[node_id]
        return node_id
