"""The index of an engine whose cache is reported: by itself, or by the worker that hosts it."""

from collections import OrderedDict

import numpy as np

from bus.cache import Answered, Dispatched, MarksReport
from gateway.routing.index.base import EndpointIndex, PrefixMatch
from radix_cache import FULL, Insert, Prefix
from radix_cache.events import Listener

REPORT_DELAY_SECONDS = 2.0  # how long after its answer a request's marks may be on their way
MAX_PENDING_MARKS = 100_000


class ExactIndex(EndpointIndex):
    """Only reports change the tree. The marks of a request that was just sent are pending beside
    it, so that the next request with that prefix follows without waiting for the report."""

    exact = True

    def __init__(self, on_event: Listener | None, boot_id: str) -> None:
        super().__init__(on_event)
        self.boot_id = boot_id
        self.synced = False  # False: a report may be missing, so a snapshot is wanted
        self._next_sequence = 0
        self._pending: dict[int, str] = {}  # a mark, and the last request that sent it
        self._pending_by_request: OrderedDict[str, list[int]] = OrderedDict()
        self._pending_count = 0
        self._expiries: OrderedDict[str, float] = OrderedDict()

    def match(self, prefix: Prefix) -> PrefixMatch:
        match = super().match(prefix)
        marks = memoryview(prefix.packed).cast("q")
        end = match.segments
        while end < len(marks) and marks[end] in self._pending:
            end += 1
        if end == match.segments:
            return match
        last = marks[end - 1]
        return PrefixMatch(end, self._pending_by_request[self._pending[last]][-1] == last)

    def dispatched(self, event: Dispatched) -> None:
        self._drop_pending(event.request_id)
        known = self.tree.match(Prefix(event.chain.hashes, event.chain.tenant)).length
        if marks := memoryview(event.chain.hashes).cast("q")[known:].tolist():
            self._pending_by_request[event.request_id] = marks
            self._pending.update(dict.fromkeys(marks, event.request_id))
            self._pending_count += len(marks)
        while self._pending_count > MAX_PENDING_MARKS:
            self._drop_pending(next(iter(self._pending_by_request)))

    def answered(self, event: Answered) -> None:
        if event.served:
            self._expiries[event.request_id] = event.at + REPORT_DELAY_SECONDS
        else:
            self._drop_pending(event.request_id)
        self.expire_pending(event.at)

    def expire_pending(self, now: float) -> None:
        """Drops the pending marks whose reports have had time to come."""
        while self._expiries:
            # A much longer wait means that the clock was set back.
            if 0 < next(iter(self._expiries.values())) - now < 60:
                break
            self._drop_pending(self._expiries.popitem(last=False)[0])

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

    def _drop_pending(self, request_id: str) -> None:
        marks = self._pending_by_request.pop(request_id, [])
        self._pending_count -= len(marks)
        for mark in marks:
            if self._pending.get(mark) == request_id:
                del self._pending[mark]
