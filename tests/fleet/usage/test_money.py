"""Cost on the pages, over REST and in exports is the sum over requests, and spending lasts."""

import csv
import io
import random
import time
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from bus.money import NANOS
from bus.spending import DAY_SECONDS, DayTotal, day_of
from bus.topics import STORED_SPENDING, USAGE
from bus.usage import UsageRecord
from fleet.maintenance.backup import copy_in, copy_out
from fleet.models import DevKey, RequestRecord, Spending, Tenant
from fleet.usage.budgets import budget_use
from fleet.usage.retention import prune
from fleet.usage.spending import stored_spending
from fleet.usage.store import store_waiting_usage
from tests.fleet.control import bus
from tests.parts import wait_for

MARCH_15 = datetime(2028, 3, 15, 12, tzinfo=UTC).timestamp()  # a Wednesday


def issue(name="bot", **fields):
    return DevKey.issue(name=name, tenant=Tenant.named("team"), **fields)


def charge(key, *costs, at=None, copies=1):
    """A gateway delivers a record for each cost, and control stores them."""
    usual = {"api": "chat/completions", "model": "m", "model_alias": "m", "status": 200}
    payer = {"dev_key": key.pk, "tenant": key.tenant.name, "tenant_account": -key.tenant_id}
    records = [
        UsageRecord(
            request_id=f"req_{random.getrandbits(96):x}",
            at=at or time.time() - number % 600,
            cost=cost,
            saved=cost // 2,
            gateway="g",
            **usual | payer,
        )
        for number, cost in enumerate(costs)
    ]
    bus(lambda link: link.publish_each(USAGE, [records] * copies))
    store_waiting_usage()


def column_sum(console, path, name):
    response = console.get(f"/api/v1/exports/{path}")
    rows = csv.DictReader(io.StringIO(b"".join(response).decode("utf-8-sig")))
    return sum(Decimal(row[name]) for row in rows)


@pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")
def test_every_sum_is_exact_however_small_or_large_its_parts(api, console):
    draw, key = random.Random(1), issue(budget=5000)
    costs = [draw.randrange(1, 40_000) for _ in range(1500)] + [1, 2000 * NANOS]
    charge(key, *costs, copies=2)
    exact = Decimal(sum(costs)) / NANOS
    assert f"{exact:.2f}" == "2000.03"
    for window in ("1h", "24h", "30d"):
        assert api.get(f"usage?window={window}")["totals"]["cost"] == float(exact)
    for by in ("model_alias", "tenant", "dev_key"):
        assert api.list(f"usage/breakdown?by={by}")[0]["figures"]["cost"] == float(exact)
    for export in ("usage.csv", "requests.csv"):
        assert column_sum(console, export, "cost") == exact
        assert column_sum(console, export, "saved") * NANOS == sum(cost // 2 for cost in costs)
    for page in ("/", f"/keys/{key.pk}/usage/", f"/tenants/{key.tenant_id}/usage/"):
        assert "$2,000.03" in console.get(page).text
    smallest = RequestRecord.objects.get(cost=1).request_id
    assert api.get(f"requests/{smallest}")["cost"] == 1e-9
    assert "$0.000000001" in console.get(f"/requests/{smallest}/").text


def test_spending_follows_a_rename_and_stays_when_its_key_moves(api, console):
    key, idle = issue(budget=5), issue("idle")
    charge(key, 4 * NANOS)
    assert "$4.00 of $5.00" in console.get("/keys/").text
    assert api.patch(f"tenants/{key.tenant_id}", name="renamed")["spent"] == 4
    assert api.patch(f"dev_keys/{key.pk}", tenant="team")["spent"] == 4
    assert {each["id"]: each["spent"] for each in api.list("dev_keys")} == {key.pk: 4, idle.pk: 0}
    assert {t["name"]: t["spent"] for t in api.list("tenants")} == {"renamed": 4, "team": 0}


def test_spending_outlasts_the_request_log_and_ends_with_its_period(api):
    key = issue(budget=100)
    for days_ago, amount in [(15, 1000), (10, 64), (2, 16), (1, 4), (0, 1)]:
        charge(key, amount * NANOS, at=MARCH_15 - days_ago * DAY_SECONDS)
    api.patch("usage/settings", retention_days=1)
    prune(MARCH_15)
    assert RequestRecord.objects.count() == 2
    use = budget_use(key, MARCH_15)
    assert (use.spent, use.share, use.resets_at) == (85, 0.85, datetime(2028, 4, 1, tzinfo=UTC))
    stored, account = stored_spending(MARCH_15), key.pk
    assert [stored.earlier[period][account] // NANOS for period in ("week", "month")] == [16, 80]
    assert sum(each.amount for each in stored.totals if each.account == account) == 5 * NANOS
    prune(MARCH_15 + 70 * DAY_SECONDS)
    assert not Spending.objects.exists()


def test_a_restore_keeps_what_was_spent_since_the_backup(api, tmp_path):
    key = issue()
    charge(key, 2 * NANOS)
    copy_out(tmp_path / "backup")
    charge(key, 3 * NANOS)
    charge(issue("later"), 10 * NANOS)
    copy_in(tmp_path / "backup", "backup")
    assert [budget_use(each, time.time()).spent for each in (key, key.tenant)] == [5, 15]
    assert Spending.objects.count() == 2


def test_control_publishes_spending_again_to_an_emptied_redis(api, server):
    key, now = issue(), time.time()
    charge(key, 7, at=now)
    server.start_background()
    for _ in range(2):
        stored = wait_for(lambda: bus(lambda link: link.latest(STORED_SPENDING)))
        assert DayTotal(key.pk, day_of(now), "g", 7) in stored.totals
        bus(lambda link: link.redis.delete(STORED_SPENDING.key))
