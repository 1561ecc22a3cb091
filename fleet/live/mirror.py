"""A copy of one endpoint's tree, kept exact by its numbered reports."""

from collections.abc import Sequence

import msgspec

from bus.cache import Node, TreeReport
from bus.presence import EndpointLoad, QueueStatus
from fleet.live.hit_counts import Tokens
from fleet.live.requests_by_node import RequestsByNode
from fleet.live.thrash import Thrash

# The field of a Summary that counts each tier and retention.
_TOTALS = {"device": "used_tokens"} | {
    name: f"{name}_tokens" for name in ("host", "disk", "session", "protected", "pinned")
}


class Summary(msgspec.Struct, kw_only=True):
    url: str
    exact: bool  # False: estimated from the requests that gateways sent there
    destination: str = ""
    replica: str = ""  # the name of a hosted engine
    capacity_tokens: int = 0
    used_tokens: int = 0  # on the device
    host_tokens: int = 0  # host and disk count only nodes with no copy in a faster tier
    disk_tokens: int = 0
    session_tokens: int = 0  # session, protected and pinned count every tier
    protected_tokens: int = 0
    pinned_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    counted_since: float | None = None  # when the first of those prompts was answered
    thrash: Thrash | None = None
    load: EndpointLoad | None = None
    queue: QueueStatus | None = None  # of its destination


class Tree(Summary, kw_only=True):
    tenants: dict[str, Tokens]  # their shares of `prompt_tokens` and `cached_tokens`
    nodes: Sequence[Node]


class Change(Summary, kw_only=True):
    """Apply `removed`, then `nodes`."""

    tenants: dict[str, Tokens] = {}  # those whose counts changed
    removed: Sequence[int] = ()
    nodes: Sequence[Node] = ()


class TreeMirror:
    def __init__(self, url: str, *, exact: bool) -> None:
        self.summary = Summary(url=url, exact=exact)
        self.nodes: dict[int, Node] = {}
        self.tenants: dict[str, Tokens] = {}
        self.requests = RequestsByNode()
        self.pins: frozenset[str] | None = None  # the names of an ACE engine's holds
        self._reported_capacity = 0
        self._boot_id = ""
        self._expected: tuple[str, int] | None = None  # boot id and sequence; None after a gap

    @property
    def synced(self) -> bool:
        return self._expected is not None

    def mark_unsynced(self) -> None:
        self._expected = None

    def continues(self, report: TreeReport) -> bool:
        return self._expected == (report.boot_id, report.sequence)

    def apply(self, report: TreeReport, *, whole: bool) -> Change:
        nodes: Sequence[Node] = report.nodes
        removed: Sequence[int] = report.removed
        if whole:
            removed = list(self.nodes.keys() - {node.node_id for node in nodes})
            nodes = [node for node in nodes if self.nodes.get(node.node_id) != node]
        if report.boot_id != self._boot_id:
            self._boot_id, self.requests = report.boot_id, RequestsByNode()  # node ids begin anew
        self.requests.apply(report)
        if whole or report.pins is not None:
            self.pins = None if report.pins is None else frozenset(report.pins)
        summary = self.summary
        for node_id in removed:
            _add_to_totals(summary, self.nodes.pop(node_id, None), -1)
        for node in nodes:
            _add_to_totals(summary, self.nodes.get(node.node_id), -1)
            _add_to_totals(summary, node, +1)
            self.nodes[node.node_id] = node
        self._reported_capacity = report.capacity_tokens
        self.update_capacity()
        self._expected = (report.boot_id, report.sequence + 1)
        return Change(**msgspec.structs.asdict(summary), removed=removed, nodes=nodes)

    def update_capacity(self) -> None:
        """KV events do not give a cache's size, but gateways read it from the engine."""
        load = self.summary.load
        stated = load.capacity_tokens if load and self.summary.exact else None
        self.summary.capacity_tokens = self._reported_capacity or stated or 0

    def tree(self) -> Tree:
        nodes = list(self.nodes.values())
        return Tree(**msgspec.structs.asdict(self.summary), tenants=self.tenants, nodes=nodes)


def _add_to_totals(summary: Summary, node: Node | None, sign: int) -> None:
    if node is None:
        return
    for total in filter(None, (_TOTALS[node.tier], _TOTALS.get(node.retention))):
        setattr(summary, total, getattr(summary, total) + sign * node.tokens)
