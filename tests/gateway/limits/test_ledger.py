"""Gateways together stay within a budget, whichever of their reports are late or lost."""

import random
from collections import deque
from datetime import date

import pytest

from bus.spending import DayTotal, StoredSpending, days_of
from gateway.limits.ledger import PEER_SILENCE_SECONDS, REPORT_SECONDS, Ledger

KEY = 1


def day(text):
    return (date.fromisoformat(text) - date(1970, 1, 1)).days


TODAY = day("2028-02-29")  # a Tuesday


class Fleet:
    """Ledgers, each with the reports of one stream that it has yet to read."""

    def __init__(self, size):
        self.unread, self.now = {}, 0.0
        for _ in range(size):
            self.join()

    def join(self, stored=None):
        ledger = Ledger(f"gateway-{self.now}")
        ledger.read_stored(stored or StoredSpending(TODAY - 1))
        self.unread[ledger] = deque()
        self.exchange(4)
        return ledger

    def report(self, ledger):
        report = ledger.next_report()
        for reports in self.unread.values():
            reports.append(report)

    def read(self, ledger):
        if self.unread[ledger]:
            ledger.read_report(self.unread[ledger].popleft(), self.now)

    def exchange(self, rounds):
        for _ in range(rounds):
            self.now += REPORT_SECONDS
            for ledger in self.unread:
                self.report(ledger)
            for ledger, reports in self.unread.items():
                while reports:
                    self.read(ledger)


def spend(ledger, budget, requests=1):
    """Sends requests that cost 1 and end at once. Returns how many were admitted."""
    for admitted in range(requests):
        if not ledger.may_spend(ledger.account(KEY, "month", TODAY), budget):
            return admitted
        ledger.charge(KEY, TODAY, 1)
    return requests


@pytest.mark.parametrize("gateways", [1, 2, 3, 8])
@pytest.mark.parametrize("seed", range(20))
def test_a_budget_is_spent_whole_and_passed_by_at_most_a_request_on_each_gateway(gateways, seed):
    draw, fleet, budget, spent = random.Random(seed), Fleet(gateways), 500, 0
    ledgers = list(fleet.unread)
    speeds = [draw.random() ** 3 for _ in ledgers]
    for _ in range(3000):
        [ledger], chance = draw.choices(ledgers, speeds), draw.random()
        if chance < 0.05:
            spent += spend(draw.choice(ledgers), budget, draw.choice([1, 5, 500]))
        elif chance < 0.15:
            fleet.report(ledger)
        elif chance < 0.155:
            fleet.unread[ledger].clear()
        else:
            fleet.read(ledger)
    for _ in range(60):
        fleet.exchange(2)
        spent += spend(ledgers[0], budget, 500)
    fleet.exchange(1)
    assert budget <= spent < budget + gateways
    assert {ledger.account(KEY, "day", TODAY).spent for ledger in ledgers} == {spent}


def test_without_redis_each_gateway_spends_its_share():
    assert [spend(ledger, 100, 100) for ledger in Fleet(4).unread] == [25] * 4


def test_a_dead_gateways_spending_reaches_a_new_one_and_its_share_is_freed():
    fleet = Fleet(2)
    dead, living = fleet.unread
    assert spend(dead, 100, 30) == 30
    fleet.exchange(2)
    del fleet.unread[dead]
    new = fleet.join()
    assert new.account(KEY, "month", TODAY).spent == 30
    del fleet.unread[new]
    fleet.exchange(round(PEER_SILENCE_SECONDS / REPORT_SECONDS) + 1)
    assert spend(living, 100, 100) == 70


def test_a_new_gateway_spends_nothing_before_it_knows_what_was_spent():
    ledger = Ledger("new")
    for now in range(3):
        ledger.read_report(ledger.next_report(), now)
    assert spend(ledger, 100) == 0
    ledger.read_stored(StoredSpending(TODAY - 1))
    assert spend(ledger, 100) == 1


def test_periods_begin_anew_and_stored_spending_counts_once():
    ledger = Ledger("here")
    ledger.charge(KEY, TODAY - 2, 1)  # control has since summed this day
    ledger.charge(KEY, TODAY, 20)
    earlier = {"week": {KEY: 300}, "month": {KEY: 4000}}
    totals = [DayTotal(KEY, TODAY, "here", 15), DayTotal(KEY, TODAY - 1, "gone", 50_000)]
    ledger.read_stored(StoredSpending(TODAY - 1, earlier, totals))

    def spent(today):
        return [ledger.account(KEY, period, today).spent for period in ("day", "week", "month")]

    assert spent(TODAY) == [20, 50_020, 54_020]
    assert spent(TODAY + 1) == [0, 50_020, 0]
    assert spent(TODAY + 6) == [0, 0, 0]


@pytest.mark.parametrize(
    ("period", "today", "first", "following"),
    [
        ("day", "2026-12-31", "2026-12-31", "2027-01-01"),
        ("week", "2027-01-03", "2026-12-28", "2027-01-04"),
        ("month", "2026-12-31", "2026-12-01", "2027-01-01"),
        ("month", "2028-02-01", "2028-02-01", "2028-03-01"),
    ],
)
def test_a_period_follows_the_calendar(period, today, first, following):
    assert days_of(period, day(today)) == range(day(first), day(following))
