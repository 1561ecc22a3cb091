"""Each event is announced once, in words that can ping nobody, and its delivery is retried."""

import time

import pytest

from bus.money import to_nanos
from bus.presence import QueueStatus
from bus.spending import day_of
from fleet.endpoints.status import Presence
from fleet.live.thrash import Thrash
from fleet.models import Spending, WebhookMessage
from fleet.tasks import send_webhooks
from fleet.webhooks.alerts import AlertCheck
from fleet.webhooks.delivery import RETRY_SECONDS, send_due_messages
from fleet.webhooks.payloads import MAX_LINES, joined, payload, quoted
from gateway.upstream import ssrf
from tests.fleet.control import BACKEND, OUTSIDE, gateway_sees, worker_runs
from tests.parts import wait_for


class Watch:
    """Control's check and its task, on a clock of the test's."""

    def __init__(self, chat):
        self.chat, self.check, self.now, self.thrashing = chat, AlertCheck(), 0.0, {}

    def told(self, seconds=12):
        """The texts that arrive while the fleet stays as it is."""
        self.chat.received.clear()
        for step in range(5):
            self.check.run(Presence.now(), self.thrashing, self.now + step * seconds / 4)
            send_due_messages(time.time())
        self.now += seconds
        return [f"{body['event']}: {body['text']}" for _, body in self.chat.received]


@pytest.fixture
def watch(api, chat):
    api.create("routing_rules", **BACKEND)
    api.create("webhooks", url=chat.url)
    return Watch(chat)


def test_an_outage_is_announced_once_also_across_a_restart(watch):
    down = {"healthy": False, "problem": "unreachable", "detail": "connection refused"}
    gateway_sees(**down)
    assert watch.told(2) == []  # it may only be restarting
    [text] = watch.told()
    assert (
        text == f"endpoint_down: The endpoint `{OUTSIDE}` of `gpus` is down: `connection refused`"
    )
    watch.check = AlertCheck()
    gateway_sees(url="http://127.0.0.1:1")  # no gateway has checked it since
    assert watch.told(600) == []
    for seconds_up, times_told in (0, 0), (2, 0), (12, 1):
        gateway_sees()
        assert watch.told(seconds_up) == []
        gateway_sees(**down)
        assert len(watch.told()) == times_told


def test_a_replica_that_fails_again_and_again_is_announced_once(api, watch):
    api.create("deployments", name="local", model="a/b", worker="worker")
    worker_runs("worker", state="loading")
    assert watch.told(600) == []
    worker_runs("worker", state="failed", detail="Out of memory.")
    [text] = watch.told()
    assert text.endswith("`local-0` of the deployment `local` has failed: `Out of memory.`")
    for state in ("loading", "failed"):
        worker_runs("worker", state=state)
        assert watch.told(600) == []


def test_a_replica_that_no_worker_starts_is_announced(api, watch):
    api.create("deployments", name="local", model="a/b")
    assert watch.told(60) == []
    assert "does not start: `Waiting for a worker" in watch.told(120)[0]


def test_load_is_announced_to_the_webhooks_that_ask_for_it(api, watch, chat):
    api.create("webhooks", url=chat.url, events=["thrash"])
    waits = [
        QueueStatus(destination="gpus", waiting={"normal": 7}, longest_wait_seconds=s)
        for s in (9, 31)
    ]
    gateway_sees(queues=(waits[0],))
    assert watch.told() == []
    gateway_sees(queues=(waits[1],))
    assert watch.told() == ["long_queue: The queue of `gpus` is long: 7 waiting, for up to 31 s."]
    watch.thrashing = {OUTSIDE: Thrash(requests=5, lost_tokens=9000, prompt_tokens=20_000)}
    assert [text.partition(":")[0] for text in watch.told()] == ["thrash", "thrash"]


def test_a_budget_is_announced_at_80_and_100_percent(api, watch):
    key = api.create("dev_keys", name="bot", budget=0.3)
    row = Spending(account=key["id"], day=day_of(time.time()), gateway="g")

    def spend(amount):
        row.amount = to_nanos(amount)
        row.save()
        return watch.told(24)

    assert spend(0.239) == []
    [warning], nothing, [refusal] = spend(0.24), spend(0.29), spend(0.3)
    assert warning.startswith("budget_80: The key `bot` of `default` has reached 80% of its budget")
    assert (nothing, "`$ 0.3 of 0.3`. Its requests are refused" in refusal) == ([], True)
    api.patch(f"dev_keys/{key['id']}", budget=1)
    assert (spend(0.5), len(spend(0.8))) == ([], 1)


def test_control_notices_and_its_task_delivers(api, chat, background):
    api.create("routing_rules", **BACKEND)
    api.create("webhooks", url=chat.url)
    gateway_sees(queues=(QueueStatus(destination="gpus", waiting={}, longest_wait_seconds=99),))
    wait_for(lambda: send_webhooks() or chat.received)


@pytest.mark.parametrize(
    ("answers", "tries", "delivered"),
    [
        ([(500, {}), (429, {"Retry-After": "90"})], [0, 5, 95], True),
        ([(503, {})] * 9, [0, 5, 35, 155, 755], False),
        ([(404, {})], [0], False),
        ([(307, {"Location": "/elsewhere"})], [0], False),
    ],
)
def test_a_delivery_is_retried_within_bounds(api, chat, answers, tries, delivered):
    made = api.create("webhooks", url=chat.url)
    WebhookMessage.objects.create(webhook_id=made["id"], event="thrash", text="Hello")
    chat.answers, tried_at = list(answers), []
    for now in range(0, 2 * sum(RETRY_SECONDS), 5):
        send_due_messages(now)
        tried_at += [now] * (len(chat.received) - len(tried_at))
    last = api.list("webhooks")[0]["last_delivery"]
    assert (tried_at, last["delivered"], WebhookMessage.objects.count()) == (tries, delivered, 0)


def test_the_address_guard_holds_on_saving_and_on_connecting(api, chat, monkeypatch):
    made = api.create("webhooks", url=chat.url)
    forbidden = {ssrf.ipaddress.ip_address("127.0.0.1")}  # the test's own receiver stands in
    monkeypatch.setattr(ssrf, "_METADATA_ADDRESSES", forbidden)
    assert "metadata" in api.call("POST", "webhooks", {"url": chat.url}).body["url"][0]
    delivery = api.call("POST", f"webhooks/{made['id']}/test").body
    assert ("metadata address" in delivery["detail"], chat.received) == (True, [])


def test_a_name_can_neither_ping_nor_link_nor_leave_its_quotes():
    text = quoted("`\n<!channel> @everyone <@U1> [pay](http://a)")
    assert text.count("`") == 2
    assert not any(each in text for each in ("\n", "<", ">", "@e", "@U", "]("))


def test_each_service_gets_its_own_form():
    text = joined([f"Line {number}" for number in range(MAX_LINES + 2)])
    assert text.endswith("Line 4\nAnd 2 more.")
    assert payload("https://hooks.slack.com/services/a", "thrash", text)["text"] == text
    assert payload("https://discord.com/api/webhooks/1/a", "thrash", text)["content"] == text
    assert payload("https://chat.googleapis.com/v1/spaces/a", "thrash", text) == {"text": text}
    [attachment] = payload("https://a.logic.azure.com/workflows/b", "thrash", text)["attachments"]
    assert [block["text"] for block in attachment["content"]["body"]] == text.split("\n")
