"""Holds requests to their budgets, and exchanges spending with control and the other gateways."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterable
from datetime import UTC, datetime

from bus.link import Link
from bus.money import plain
from bus.spending import DAY_SECONDS, day_of, days_of
from bus.topics import SPENDING, STORED_SPENDING
from gateway.errors import ApiError
from gateway.limits.ledger import REPORT_SECONDS, Ledger
from gateway.limits.rate_limits import Holder, subject

NEAR_END_REQUESTS = 128  # a budget is near its end when it pays for fewer than this many
ANSWER_SECONDS = 1.0
CONFIRM_SECONDS = 10.0  # longer than it takes to drop a peer that has died
# A gateway that is killed takes its unreported charges with it. So it reports before the next
# report is due, once they pass this part of what is left of a budget.
UNREPORTED_SHARE = 0.01


class Budgets:
    def __init__(self, gateway: str) -> None:
        self._ledger = Ledger(gateway)
        self._report_due = asyncio.Event()
        self._news = asyncio.Event()  # set, and replaced, with each message that is read
        self._asked = False  # the peers were asked to confirm every charge so far
        self._urgent = False
        self._overdue = 0  # a report that the peers did not answer in time

    async def check(self, holders: list[Holder], at: float, *, is_priced: bool) -> None:
        """Refuses, with 429, if one of the holders has spent its budget.

        Only near a budget's end does it wait for the other gateways.
        """
        today = day_of(at)
        if is_priced and self._ledger.peers and self._is_near_end(holders, today):
            await self._hear_from_peers()
        if not self._allow(holders, today):
            await self._wait_for_share(holders, today)

    async def _hear_from_peers(self) -> None:
        """A client's last request may have ended elsewhere, and is then no longer in flight."""
        ledger = self._ledger
        if ledger.confirmed < self._overdue:
            return
        wanted, self._urgent = ledger.sequence + 1, True
        self._report_due.set()
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                while ledger.confirmed < wanted:
                    await self._news.wait()
        except TimeoutError:
            self._overdue = wanted

    async def _wait_for_share(self, holders: list[Holder], today: int) -> None:
        try:
            async with asyncio.timeout(CONFIRM_SECONDS):
                while not self._allow(holders, today):
                    self._ask_peers()
                    await self._news.wait()
        except TimeoutError:
            message = (
                "This gateway cannot reach the rest of the fleet to confirm what is left of the "
                "budget. Try again, and check that Redis and control are up."
            )
            raise ApiError(429, "budget_unconfirmed", message, retry_after=1) from None

    def charge(self, holders: Iterable[Holder], cost: int, at: float) -> None:
        """Spending is counted without a budget too, so that a new one holds at once."""
        today, self._asked = day_of(at), False
        for holder in holders:
            account = self._ledger.charge(holder.id, today, cost)
            if holder.budget is None:
                continue
            if account.unreported > UNREPORTED_SHARE * (holder.budget - account.spent):
                self._report_due.set()

    async def send_reports(self, link: Link) -> None:
        while True:
            self._report_due.clear()
            urgent, self._urgent = self._urgent, False
            await link.publish(SPENDING, [self._ledger.next_report(urgent=urgent)])
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(REPORT_SECONDS):
                    await self._report_due.wait()

    async def send_last_report(self, link: Link) -> None:
        await link.publish(SPENDING, [self._ledger.next_report(last=True)])

    async def follow_reports(self, link: Link) -> None:
        async for reports in link.follow(SPENDING, replay=True):
            if self._ledger.read_report(reports[0], time.monotonic()):
                self._report_due.set()
            self._wake_requests()

    async def follow_stored(self, link: Link) -> None:
        async for stored in link.follow(STORED_SPENDING, replay=True):
            self._ledger.read_stored(stored[0])
            self._wake_requests()

    def _is_near_end(self, holders: list[Holder], today: int) -> bool:
        """While an account's first request runs, any other may be the last that it can pay for."""
        is_near = False
        for holder in holders:
            account = self._ledger.account(holder.id, holder.budget_period, today)
            left = (holder.budget or 0) - account.spent
            if left <= 0:
                return False
            if account.last_cost is None:
                account.last_cost = math.inf
            else:
                is_near |= left < NEAR_END_REQUESTS * account.last_cost
        return is_near

    def _allow(self, holders: list[Holder], today: int) -> bool:
        allowed = True
        for holder in holders:
            account = self._ledger.account(holder.id, holder.budget_period, today)
            budget = holder.budget or 0
            if account.spent >= budget:
                raise _exceeded(holder, today)
            allowed &= self._ledger.may_spend(account, budget)
        return allowed

    def _ask_peers(self) -> None:
        if not self._asked:
            self._asked = self._urgent = True
            self._report_due.set()

    def _wake_requests(self) -> None:
        self._news.set()
        self._news = asyncio.Event()


def _exceeded(holder: Holder, today: int) -> ApiError:
    """It has no `retry_after`, since some clients would sleep for the rest of the month."""
    period = holder.budget_period
    renewal = datetime.fromtimestamp(days_of(period, today).stop * DAY_SECONDS, UTC)
    message = (
        f"{subject(holder)} has spent its budget of {plain(holder.budget or 0)} a {period}. "
        f"It starts anew on {renewal:%Y-%m-%d} at 00:00 UTC, or an admin can raise it."
    )
    return ApiError(429, "budget_exceeded", message, should_retry=False)
