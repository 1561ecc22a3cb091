"""Sends the messages that are due, through the transport that guards the gateway's own calls."""

import asyncio
import logging
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec

from fleet.clients.bus import fleet_secret
from fleet.models import Webhook, WebhookMessage
from fleet.webhooks.payloads import payload
from gateway.upstream import UpstreamError, transport_for
from gateway.upstream.errors import seconds_to_wait

ANSWER_SECONDS = 10.0
RETRY_SECONDS = (5, 30, 120, 600)  # after each failed try
TEST_EVENT = "test"

_TEST_TEXT = "This is a test from ACE Fleet. Its events will arrive here."

log = logging.getLogger(__name__)


class Result(NamedTuple):
    delivered: bool
    detail: str  # never the receiver's words, which could be any page of a private network
    retry_after: int | None = None  # in seconds, at the least. None: another try cannot help


def send_due_messages(now: float) -> None:
    """Sends the oldest message of each webhook, since chat services take about one a second."""
    due = WebhookMessage.objects.filter(due_at__lte=now).select_related("webhook").order_by("-pk")
    messages = list({message.webhook_id: message for message in due}.values())
    if not messages:
        return

    async def send_all() -> list[Result]:
        return await asyncio.gather(*(_post(it.webhook, it.event, it.text) for it in messages))

    for message, result in zip(messages, asyncio.run(send_all()), strict=True):
        stored = WebhookMessage.objects.filter(pk=message.pk)
        if result.retry_after is None or message.tries >= len(RETRY_SECONDS):
            stored.delete()
            if not result.delivered:
                log.warning("Gave up a message to %r: %s", message.webhook.name, result.detail)
        else:
            wait = min(max(RETRY_SECONDS[message.tries], result.retry_after), max(RETRY_SECONDS))
            stored.update(tries=message.tries + 1, due_at=now + wait)
            result = result._replace(detail=f"{result.detail} It is tried again in {wait} s.")
        _record(message.webhook, message.event, result)


def send_test(webhook: Webhook) -> dict[str, object]:
    """Sends a message now, once. Returns the webhook's new `last_delivery`."""
    return _record(webhook, TEST_EVENT, asyncio.run(_post(webhook, TEST_EVENT, _TEST_TEXT)))


def _record(webhook: Webhook, event: str, result: Result) -> dict[str, object]:
    at = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    delivery = {"at": at, "event": event, "delivered": result.delivered, "detail": result.detail}
    Webhook.objects.filter(pk=webhook.pk).update(last_delivery=delivery)
    return delivery


async def _post(webhook: Webhook, event: str, text: str) -> Result:
    if not webhook.encrypted_url:
        return Result(False, "It has no URL. Edit it, and give the whole URL.")
    url = fleet_secret().decrypt(webhook.encrypted_url)
    parts = urlsplit(url)
    origin = f"{parts.scheme}://{parts.netloc}"
    transport = transport_for(origin, origin, "", query=parts.query)
    call = transport.call(parts.path or "/", msgspec.json.encode(payload(url, event, text)))
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            await call.start()
            await call.read()
    except (UpstreamError, TimeoutError) as error:
        if not call.status:
            cause = str(error) or f"no answer within {ANSWER_SECONDS:.0f} s"
            return Result(False, f"It could not be reached: {cause}.", retry_after=0)
    finally:
        call.abort("only its status counts")
        await transport.close()
    return _result(call.status, call.retry_after)


def _result(status: int, retry_after: bytes) -> Result:
    detail = f"It answered {status}."
    if 300 <= status < 400:
        return Result(False, f"{detail} Redirects are not followed: give the final URL.")
    if status in (408, 429) or status >= 500:
        return Result(False, detail, seconds_to_wait(retry_after) or 0)
    return Result(200 <= status < 300, detail)
