"""Adds misses up by key, cause and client, and ranks the causes by the tokens that they lost."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from django.db.models import Sum
from django.utils import timezone

from fleet.access.visibility import EVERYTHING, Visible
from fleet.misses.wording import ADVICE, TITLES
from fleet.models import MissTally, RequestRecord

DEFAULT_PERIOD = timedelta(days=7)
CLIENTS_PER_HOUR = 10  # for each key; a User-Agent may hold an id, and differ every time
CLIENTS_SHOWN = 3
OTHER_CLIENTS = "(others)"


@dataclass
class Client:
    user_agent: str
    requests: int
    lost_tokens: int


@dataclass
class Cause:
    cause: str
    miss_reason: str
    title: str
    advice: str
    requests: int = 0
    lost_tokens: int = 0
    clients: list[Client] = field(default_factory=list)  # the worst first


def count_misses(records: Iterable[RequestRecord]) -> None:
    """Tallies the misses that have advice. Call it once per record, holding the usage lock."""
    misses = [each for each in records if each.miss_cause in ADVICE]
    if not misses:
        return
    stored = MissTally.objects.filter(
        dev_key__in={each.dev_key for each in misses}, hour__in={_hour(each.at) for each in misses}
    )
    rows = {(each.dev_key, each.hour, each.cause, each.user_agent): each for each in stored}
    clients: dict[tuple[int, datetime], set[str]] = {}
    for dev_key, hour, _, client in rows:
        clients.setdefault((dev_key, hour), set()).add(client)
    changed = {}
    for miss in misses:
        hour, client = _hour(miss.at), miss.user_agent
        named = clients.setdefault((miss.dev_key, hour), set())
        if client not in named and len(named) >= CLIENTS_PER_HOUR:
            client = OTHER_CLIENTS
        named.add(client)
        key = (miss.dev_key, hour, miss.miss_cause, client)
        if key not in changed:
            before = rows.get(key)
            changed[key] = MissTally(
                dev_key=miss.dev_key,
                hour=hour,
                reason=miss.miss_reason or "",
                cause=miss.miss_cause,
                user_agent=client,
                requests=before.requests if before else 0,
                lost_tokens=before.lost_tokens if before else 0,
            )
        changed[key].requests += 1
        changed[key].lost_tokens += miss.lost_tokens
    MissTally.objects.bulk_create(
        changed.values(),
        update_conflicts=True,
        unique_fields=["dev_key", "hour", "cause", "user_agent"],
        update_fields=["requests", "lost_tokens"],
    )


def ranked(
    dev_key: int | None = None, since: datetime | None = None, visible: Visible = EVERYTHING
) -> list[Cause]:
    """The miss causes of one key or of all, worst first. `since` is rounded down to the hour."""
    first_hour = _hour(since or timezone.now() - DEFAULT_PERIOD)
    rows = visible.rows(MissTally.objects.filter(hour__gte=first_hour))
    if dev_key is not None:
        rows = rows.filter(dev_key=dev_key)
    sums = rows.values_list("cause", "reason", "user_agent").annotate(
        count=Sum("requests"), lost=Sum("lost_tokens")
    )
    causes: dict[str, Cause] = {}
    for name, reason, client, requests, lost in sums.order_by("-lost", "-count"):
        cause = causes.setdefault(name, Cause(name, reason, TITLES[name], ADVICE[name]))
        cause.requests += requests
        cause.lost_tokens += lost
        if len(cause.clients) < CLIENTS_SHOWN:
            cause.clients.append(Client(client, requests, lost))
    return sorted(causes.values(), key=lambda each: (-each.lost_tokens, -each.requests))


def _hour(moment: datetime) -> datetime:
    return moment.replace(minute=0, second=0, microsecond=0)
