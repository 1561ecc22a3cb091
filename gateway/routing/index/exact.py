"""An ACE engine's holdings, as the engine itself reports them."""

from collections import OrderedDict

import numpy as np

from bus.cache import Answered, Dispatched, MarksReport
from gateway.routing.index.base import EndpointIndex, PrefixMatch
from radix_cache import FULL, Insert, Prefix
from radix_cache.events import Listener

REPORT_DELAY_SECONDS = 2.0  # how long after its answer a request's marks may be on their way
MAX_PROMISED_MARKS = 100_000


class ExactIndex(EndpointIndex):
    """Only reports change the tree. A request that was just sent is a promise, kept beside it,
    so that the next one with its prefix follows it without waiting for the report."""

    exact = True

    def __init__(self, on_event: Listener | None, boot_id: str) -> None:
        super().__init__(on_event)
        self.boot_id = boot_id
        self.synced = False  # False: a report may be missing, so a snapshot is wanted
        self._next_sequence = 0
        self._pending: dict[int, str] = {}  # a mark, and the last request that promised it
        self._promises: OrderedDict[str, list[int]] = OrderedDict()
        self._promised_count = 0
        self._lapses: OrderedDict[str, float] = OrderedDict()

    def held(self, prefix: Prefix) -> PrefixMatch:
        held = super().held(prefix)
        marks = memoryview(prefix.packed).cast("q")
        end = held.segments
        while end < len(marks) and marks[end] in self._pending:
            end += 1
        if end == held.segments:
            return held
        last = marks[end - 1]
        return PrefixMatch(end, self._promises[self._pending[last]][-1] == last)

    def dispatched(self, event: Dispatched) -> None:
        self._withdraw(event.request_id)
        known = self.tree.match(Prefix(event.chain.hashes, event.chain.tenant)).length
        if marks := memoryview(event.chain.hashes).cast("q")[known:].tolist():
            self._promises[event.request_id] = marks
            self._pending.update(dict.fromkeys(marks, event.request_id))
            self._promised_count += len(marks)
        while self._promised_count > MAX_PROMISED_MARKS:
            self._withdraw(next(iter(self._promises)))

    def answered(self, event: Answered) -> None:
        if event.served:
            self._lapses[event.request_id] = event.at + REPORT_DELAY_SECONDS
        else:
            self._withdraw(event.request_id)
        self.expire_pending(event.at)

    def expire_pending(self, now: float) -> None:
        """Ends the promises whose reports have had time to come."""
        while self._lapses and next(iter(self._lapses.values())) <= now:
            self._withdraw(self._lapses.popitem(last=False)[0])

    def reported(self, report: MarksReport) -> None:
        if report.whole:
            self.tree.flush(report.at)
        follows = self.synced and report.sequence == self._next_sequence
        self.synced = follows or report.whole or report.sequence == 0
        self._next_sequence = report.sequence + 1
        for chain in report.dropped:
            self.tree.drop(Prefix(chain.hashes, chain.tenant), report.at, "capacity")
            self._pending.pop(int.from_bytes(chain.hashes[-8:], "little", signed=True), None)
        for chain in report.held:
            sizes = np.frombuffer(chain.tokens, np.int64)
            self.tree.insert(Insert(Prefix(chain.hashes, chain.tenant), {FULL: sizes}, report.at))
            for mark in memoryview(chain.hashes).cast("q") if self._pending else ():
                self._pending.pop(mark, None)

    def _withdraw(self, request_id: str) -> None:
        marks = self._promises.pop(request_id, [])
        self._promised_count -= len(marks)
        for mark in marks:
            if self._pending.get(mark) == request_id:
                del self._pending[mark]
