"""Outside engines report no tree, so this makes their reports from the gateways' own index."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from bus import cache as wire
from bus.grant import WARM_UP_PREFIX
from bus.tree_rows import reported_event, reported_node
from gateway.routing.index import Index
from radix_cache import Prefix, events

_UNSHOWN_SECONDS = 60  # an estimate outlasts a restart of the gateways, as the engine's cache does


@dataclass
class _Ledger:
    """One endpoint's nodes, and what happened since its last report."""

    rows: dict[int, events.NodeRow] = field(default_factory=dict)
    touched: set[int] = field(default_factory=set)
    happened: list[wire.NodeEvent] = field(default_factory=list)
    requests: list[tuple[str, int]] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    next_report: int = 0  # 0 while it is not shown
    wanted_at: float = field(default_factory=time.monotonic)


class Estimates:
    def __init__(self) -> None:
        self._index = Index(on_event=self._record)
        self._ledgers: defaultdict[str, _Ledger] = defaultdict(_Ledger)
        self._hosted: Collection[str] = ()
        self._now = 0.0

    def fold(self, facts: Iterable[wire.IndexEvent]) -> list[wire.TreeReport]:
        """Returns a report for each shown endpoint that the facts are about."""
        urls = set()
        for fact in facts:
            if isinstance(fact, wire.MarksReport | wire.Load) or fact.endpoint in self._hosted:
                continue
            self._now = fact.at
            self._index.apply(fact)
            urls.add(fact.endpoint)
            if isinstance(fact, wire.Restarted) or fact.request_id.startswith(WARM_UP_PREFIX):
                continue  # a pin's warm-up fills the tree, but is no part of the hit rate
            if isinstance(fact, wire.Dispatched):
                self._file(fact)
            elif fact.cached_tokens is not None:
                self._ledgers[fact.endpoint].prompt_tokens += fact.prompt_tokens or 0
                self._ledgers[fact.endpoint].cached_tokens += fact.cached_tokens
        return [self._report(url) for url in urls if self._ledgers[url].next_report]

    def show(self, outside: Collection[str], hosted: Collection[str]) -> list[wire.TreeReport]:
        """Takes the endpoints that exist now. Returns a first report for each new outside one."""
        self._hosted = hosted
        self._index.expire(time.time())
        now = time.monotonic()
        for url, ledger in list(self._ledgers.items()):
            if url in outside:
                ledger.wanted_at = now
            elif url in hosted or now - ledger.wanted_at > _UNSHOWN_SECONDS:
                del self._ledgers[url]
                self._index.forget(url)
        return [self._report(url) for url in outside if not self._ledgers[url].next_report]

    def hide(self, url: str) -> None:
        if ledger := self._ledgers.get(url):
            ledger.next_report = 0
            ledger.touched, ledger.happened, ledger.requests = set(), [], []

    def _file(self, fact: wire.Dispatched) -> None:
        """Notes the node that the request ends on."""
        ledger, tree = self._ledgers[fact.endpoint], self._index.endpoints[fact.endpoint].tree
        if ledger.next_report and fact.chain.hashes:
            match = tree.match(Prefix(fact.chain.hashes, fact.chain.tenant))
            if match.length:
                ledger.requests.append((fact.request_id, match.node.node_id))

    def _record(self, url: str, event: events.Event) -> None:
        ledger, row = self._ledgers[url], event.node
        events.apply(ledger.rows, event)
        if not ledger.next_report:
            return
        ledger.touched.add(row.node_id)
        if event.child is not None:
            ledger.touched.add(event.child)
        if event.kind is not events.EventKind.TOUCH:
            ledger.happened.append(reported_event(event, row.namespace, self._now))

    def _report(self, url: str) -> wire.TreeReport:
        ledger, holdings = self._ledgers[url], self._index.endpoints.get(url)
        whole = not ledger.next_report
        changed = sorted(ledger.rows if whole else ledger.touched)
        rows = [ledger.rows[each] for each in changed if each in ledger.rows]
        report = wire.TreeReport(
            endpoint=url,
            boot_id="estimate",
            sequence=ledger.next_report,
            whole=whole,
            at=self._now,
            capacity_tokens=(holdings and holdings.capacity) or 0,
            nodes=tuple(reported_node(row, row.namespace) for row in rows),
            removed=tuple(each for each in changed if each not in ledger.rows),
            events=tuple(ledger.happened),
            requests=tuple(ledger.requests),
            prompt_tokens=ledger.prompt_tokens,
            cached_tokens=ledger.cached_tokens,
        )
        ledger.next_report += 1
        ledger.touched, ledger.happened, ledger.requests = set(), [], []
        return report
