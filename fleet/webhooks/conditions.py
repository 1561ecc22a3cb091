"""What is wrong with the fleet now, for each event that a webhook can ask for."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from fleet.endpoints.status import Endpoint, Presence, endpoints, replicas
from fleet.live.queues import queue_views
from fleet.live.thrash import Thrash
from fleet.models import Deployment, Destination, DevKey, Tenant, UsageSettings, WebhookEvent
from fleet.usage.budgets import budget_uses
from fleet.webhooks.payloads import quoted
from gateway.dialects import DIALECTS, Cloud

DOWN_SECONDS = 5.0
NO_WORKER_SECONDS = 120.0
LONG_WAIT_SECONDS = 30.0

_DOWN = ("down", "unauthorized", "stalled", "ejected")
_BUDGET_SHARES = {WebhookEvent.BUDGET_80: 0.8, WebhookEvent.BUDGET_100: 1.0}


@dataclass(frozen=True)
class Condition:
    """A subject that has no condition is well."""

    event: str
    subject: str
    sentence: str = ""  # empty: it is not known to be wrong, nor to be well again
    after_seconds: float = 0.0  # for which it must last before it is announced


def fleet_conditions(presence: Presence, thrashing: Mapping[str, Thrash]) -> Iterator[Condition]:
    """`thrashing` is by URL."""
    known = endpoints(presence)
    yield from _down_endpoints(known)
    yield from _failed_replicas(presence)
    yield from _long_queues(presence)
    for endpoint in known:
        thrash = thrashing.get(endpoint.url)
        if thrash and not isinstance(DIALECTS.get(endpoint.engine), Cloud):
            sentence = (
                f"The cache of {quoted(endpoint.name)} is thrashing: in {thrash.seconds // 60} "
                f"minutes, {thrash.requests:,} requests needed {thrash.lost_tokens:,} tokens that "
                "it had evicted."
            )
            yield Condition(WebhookEvent.THRASH, endpoint.name, sentence)


def budget_conditions(now: float) -> Iterator[Condition]:
    keys = DevKey.unrevoked().exclude(budget=None).select_related("tenant")
    holders: list[DevKey | Tenant] = [*keys, *Tenant.objects.exclude(budget=None)]
    currency = UsageSettings.current().currency
    for holder, use in zip(holders, budget_uses(holders, now), strict=True):
        for event, share in _BUDGET_SHARES.items():
            if use.spent and round(use.share or 0, 9) >= share:
                kind, name = "tenant", quoted(holder)
                if isinstance(holder, DevKey):
                    kind, name = "key", f"{name} of {quoted(holder.tenant)}"
                amounts = quoted(f"{currency} {_amount(use.spent)} of {_amount(use.budget or 0)}")
                outcome = "Its requests are refused until" if share == 1 else "It renews on"
                sentence = (
                    f"The {kind} {name} has reached {share:.0%} of its budget for the "
                    f"{use.period}: {amounts}. {outcome} {use.resets_at:%d %B} (UTC)."
                )
                # A new period or a new budget is a new subject.
                subject = f"{kind} {holder.pk} {use.since:%F} {use.period} {use.budget}"
                yield Condition(event, subject, sentence)


def _amount(money: float) -> str:
    return f"{money:,.2f}" if money >= 1 else f"{money:.3g}"


def _down_endpoints(known: Iterable[Endpoint]) -> Iterator[Condition]:
    for endpoint in known:
        subject = endpoint.replica or str(endpoint.id)
        if endpoint.state in _DOWN:
            name = f"{quoted(endpoint.name)} of {quoted(endpoint.destination)}"
            sentence = f"The endpoint {name} is down: {quoted(endpoint.detail)}"
            yield Condition(WebhookEvent.ENDPOINT_DOWN, subject, sentence, DOWN_SECONDS)
        elif not endpoint.up:
            yield Condition(WebhookEvent.ENDPOINT_DOWN, subject)


def _failed_replicas(presence: Presence) -> Iterator[Condition]:
    event = WebhookEvent.DEPLOYMENT_FAILED
    for deployment in Deployment.objects.select_related("destination"):
        for replica in replicas(deployment, presence):
            subject = f"{deployment.pk} {replica.name}"
            name = f"The replica {quoted(replica.name)} of the deployment {quoted(deployment.name)}"
            if replica.state == "failed":
                yield Condition(event, subject, f"{name} has failed: {quoted(replica.detail)}")
            elif replica.state == "pending":  # its worker may have died
                sentence = f"{name} does not start: {quoted(replica.detail)}"
                yield Condition(event, subject, sentence, NO_WORKER_SECONDS)
            elif replica.state not in ("ready", "asleep"):  # a failed replica is tried again
                yield Condition(event, subject)


def _long_queues(presence: Presence) -> Iterator[Condition]:
    views = queue_views(presence.gateways).values()
    queues = {view.queue.destination: view.queue for view in views if view.queue}
    for destination in Destination.objects.filter(name__in=queues):
        queue = queues[destination.name]
        if queue.longest_wait_seconds >= min(LONG_WAIT_SECONDS, destination.max_queue_seconds / 2):
            sentence = (
                f"The queue of {quoted(destination)} is long: {sum(queue.waiting.values()):,} "
                f"waiting, for up to {queue.longest_wait_seconds:.0f} s."
            )
            yield Condition(WebhookEvent.LONG_QUEUE, str(destination.pk), sentence)
