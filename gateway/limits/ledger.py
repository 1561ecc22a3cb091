"""What every key and tenant has spent, as one gateway knows it. It does no I/O.

Each gateway counts its own charges, and reports its totals until every other has confirmed them.
Totals only grow, so a report may be lost or repeated. With N gateways, one admits a request only
while its unconfirmed charges are below an Nth of what it last knew to be left. Together they
thus pass a budget only by the requests in flight, however late the reports are.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field

from bus.spending import DayTotal, Period, SpendingReport, StoredSpending, days_of

REPORT_SECONDS = 0.5
# Counted only while this gateway's own reports come back, so an outage of Redis drops no peer.
PEER_SILENCE_SECONDS = 5.0


@dataclass(slots=True)
class Account:
    totals: dict[tuple[int, str], int] = field(default_factory=dict)  # by day and gateway
    period: Period | None = None
    days: range = range(0)  # of the period that `spent` is the sum of
    spent: int = 0
    unreported: int = 0  # our charges since our latest report
    unconfirmed: int = 0  # those, and the earlier ones that a peer has yet to confirm
    last_cost: float | None = None


@dataclass(slots=True)
class _Peer:
    heard_at: float  # by `Ledger._connected_seconds`
    sequence: int = 0  # of its latest report
    confirmed: int = 0  # the latest of our reports that it has read


class Ledger:
    def __init__(self, gateway: str) -> None:
        self.sequence = 0  # of our latest report
        self.confirmed = 0  # the latest of our reports that every peer has answered
        self._gateway = gateway
        self._accounts: defaultdict[int, Account] = defaultdict(Account)
        self._stored: StoredSpending | None = None
        self.peers: dict[str, _Peer] = {}
        self._unreported: set[int] = set()  # this and the next are accounts with such charges
        self._unconfirmed: set[int] = set()
        self._reported: deque[tuple[int, dict[int, int]]] = deque()  # charges, by our sequence
        self._whole_from = 0  # until this report is confirmed, each one holds all totals
        self._echoed_at: float | None = None  # None while earlier reports are being replayed
        self._connected_seconds = 0.0

    def charge(self, number: int, day: int, amount: int) -> Account:
        account, source = self._accounts[number], (day, self._gateway)
        account.totals[source] = account.totals.get(source, 0) + amount
        if day in account.days:
            account.spent += amount
        account.unreported += amount
        account.unconfirmed += amount
        account.last_cost = amount
        self._unreported.add(number)
        return account

    def account(self, number: int, period: Period, today: int) -> Account:
        """The account, with its `spent` for the period that `today` is in."""
        account = self._accounts[number]
        if account.period != period or today not in account.days:
            account.period, account.days = period, days_of(period, today)
            account.spent = self._sum(number, period, account.days)
        return account

    def may_spend(self, account: Account, budget: int) -> bool:
        """Whether this gateway is within its share of what is left of the budget."""
        if self._stored is None or self._connected_seconds < REPORT_SECONDS:
            return False  # control and the peers have yet to tell a new gateway what was spent
        return account.unconfirmed * len(self.peers) < budget - account.spent

    def next_report(self, *, urgent: bool = False, last: bool = False) -> SpendingReport:
        self.sequence += 1
        if self._unreported:
            charges = {number: self._accounts[number].unreported for number in self._unreported}
            self._reported.append((self.sequence, charges))
            self._unconfirmed |= self._unreported
            while self._unreported:
                self._accounts[self._unreported.pop()].unreported = 0
        whole = last or self.confirmed < self._whole_from
        totals = [
            DayTotal(number, day, gateway, amount)
            for number in (self._accounts if whole else self._unconfirmed)
            for (day, gateway), amount in self._accounts[number].totals.items()
            if whole or gateway == self._gateway
        ]
        seen = {name: peer.sequence for name, peer in self.peers.items()}
        return SpendingReport(self._gateway, self.sequence, seen, totals, urgent, last)

    def read_report(self, report: SpendingReport, now: float) -> bool:
        """Takes each report in the stream, ours too. Returns whether its sender awaits ours."""
        if report.gateway == self._gateway:
            self._note_echo(report.sequence, now)
            return False
        self._merge(report.totals)
        if report.last or self._echoed_at is None:
            self.peers.pop(report.gateway, None)
            return False
        is_new = report.gateway not in self.peers
        if is_new:
            self._whole_from = self.sequence + 1
        confirmed = report.seen.get(self._gateway, 0)
        self.peers[report.gateway] = _Peer(self._connected_seconds, report.sequence, confirmed)
        self._confirm(self.sequence)
        return is_new or report.urgent

    def read_stored(self, stored: StoredSpending) -> None:
        before, self._stored = self._stored, stored
        if not before or before.first_day != stored.first_day or before.earlier != stored.earlier:
            for account in self._accounts.values():
                kept = (each for each in account.totals.items() if each[0][0] >= stored.first_day)
                account.totals, account.days = dict(kept), range(0)
        self._merge(stored.totals)

    def _sum(self, number: int, period: Period, days: range) -> int:
        spent = sum(n for (day, _), n in self._accounts[number].totals.items() if day in days)
        if self._stored and self._stored.first_day - 1 in days:
            spent += self._stored.earlier.get(period, {}).get(number, 0)
        return spent

    def _merge(self, totals: list[DayTotal]) -> None:
        first_day = self._stored.first_day if self._stored else 0
        for number, day, gateway, amount in totals:
            account = self._accounts[number]
            more = amount - account.totals.get((day, gateway), 0)
            if more > 0 and day >= first_day:
                account.totals[day, gateway] = amount
                if day in account.days:
                    account.spent += more

    def _note_echo(self, sequence: int, now: float) -> None:
        if self._echoed_at is not None:
            self._connected_seconds += min(now - self._echoed_at, REPORT_SECONDS)
        self._echoed_at = now
        oldest = self._connected_seconds - PEER_SILENCE_SECONDS
        self.peers = {name: peer for name, peer in self.peers.items() if peer.heard_at > oldest}
        self._confirm(sequence)

    def _confirm(self, at_most: int) -> None:
        """Forgets the charges in the reports that every peer has read."""
        self.confirmed = min([at_most, *(peer.confirmed for peer in self.peers.values())])
        while self._reported and self._reported[0][0] <= self.confirmed:
            for number, amount in self._reported.popleft()[1].items():
                account = self._accounts[number]
                account.unconfirmed -= amount
                if not account.unconfirmed:
                    self._unconfirmed.discard(number)
