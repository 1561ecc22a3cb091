"""Announces each condition once, when it begins, by storing a message for each webhook."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing

from django.db import Error as DatabaseError
from django.db import transaction

from bus.link import BusError, Link
from fleet.db.thread import SqlThread
from fleet.endpoints.status import Presence
from fleet.live.thrash import Thrash
from fleet.live.tree_mirrors import TreeMirrors
from fleet.models import Alert, Webhook, WebhookEvent, WebhookMessage
from fleet.webhooks.conditions import Condition, budget_conditions, fleet_conditions
from fleet.webhooks.payloads import joined

CHECK_SECONDS = 1.0
BUDGET_CHECK_SECONDS = 5.0
# A subject must be well for this long before it is announced again. A queue comes and goes.
WELL_SECONDS = 10.0
LOAD_WELL_SECONDS = 300.0

_LOAD_EVENTS = (WebhookEvent.THRASH, WebhookEvent.LONG_QUEUE)

Key = tuple[str, str]  # an event and its subject

log = logging.getLogger(__name__)


class Transitions:
    """Decides which conditions begin and end. It times them in memory, so a restart only delays."""

    def __init__(self) -> None:
        self._wrong_since: dict[Key, float] = {}
        self._well_since: dict[Key, float] = {}

    def step(
        self, conditions: Iterable[Condition], announced: Collection[Key], now: float
    ) -> tuple[list[Condition], list[Key]]:
        found = {(each.event, each.subject): each for each in conditions}
        wrong = [key for key in found if found[key].sentence and key not in announced]
        well = [key for key in announced if key not in found]
        self._wrong_since = {key: self._wrong_since.get(key, now) for key in wrong}
        self._well_since = {key: self._well_since.get(key, now) for key in well}
        begun = [
            found[key] for key in wrong if now - self._wrong_since[key] >= found[key].after_seconds
        ]
        return begun, [key for key in well if now - self._well_since[key] >= _well_seconds(key[0])]


def _well_seconds(event: str) -> float:
    return LOAD_WELL_SECONDS if event in _LOAD_EVENTS else WELL_SECONDS


class AlertCheck:
    def __init__(self) -> None:
        self._transitions = Transitions()
        self._budgets: list[Condition] = []
        self._budgets_due = 0.0

    def run(self, presence: Presence, thrashing: Mapping[str, Thrash], now: float) -> None:
        """`now` is monotonic."""
        webhooks = list(Webhook.objects.all())
        wanted = {event for event in WebhookEvent if any(each.wants(event) for each in webhooks)}
        conditions: list[Condition] = []
        if wanted:
            if now >= self._budgets_due:  # there may be thousands
                self._budgets = list(budget_conditions(time.time()))
                self._budgets_due = now + BUDGET_CHECK_SECONDS
            conditions = [*fleet_conditions(presence, thrashing), *self._budgets]
        stored = Alert.objects.values_list("event", "subject", "pk")
        announced = {(event, subject): pk for event, subject, pk in stored}
        conditions = [each for each in conditions if each.event in wanted]
        begun, ended = self._transitions.step(conditions, announced, now)
        if begun or ended:
            with transaction.atomic():
                for key in ended:
                    Alert.objects.filter(pk=announced[key]).delete()
                _announce(begun)


def _announce(begun: list[Condition]) -> None:
    Alert.objects.bulk_create(Alert(event=each.event, subject=each.subject) for each in begun)
    sentences: dict[str, list[str]] = defaultdict(list)
    for condition in begun:
        sentences[condition.event].append(condition.sentence)
    WebhookMessage.objects.bulk_create(
        WebhookMessage(webhook=webhook, event=event, text=joined(sentences[event]))
        for webhook in Webhook.objects.all()
        for event in sentences
        if webhook.wants(event)
    )


async def check_alerts_forever(link: Link, tree_mirrors: TreeMirrors) -> None:
    check = AlertCheck()
    with closing(SqlThread("alerts")) as sql:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            summaries = (mirror.summary for mirror in tree_mirrors.mirrors.values())
            thrashing = {each.url: each.thrash for each in summaries if each.thrash}
            try:
                await sql.call(check.run, await Presence.read(link), thrashing, time.monotonic())
            except (BusError, DatabaseError) as error:
                log.debug("Alerts wait for Redis or the database: %s", error)
