"""Fills a database with a month of requests, for `pages.py`. Import it after Django's setup.

Yesterday and today are stored as the control plane would store them. The days before are copies
of yesterday, records and rollups alike, made in SQL.
"""

import random
import time
from datetime import UTC, datetime
from itertools import accumulate
from typing import Any

import msgspec
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection, transaction
from django.db.models import Max, Model

from bus.misses import CandidateScore, Change, Diagnosis, Span
from fleet import models
from fleet.catalog.publish import config_transaction
from fleet.planner.runner import run_waiting_plans
from fleet.serializers.deployments import DeploymentSerializer
from fleet.serializers.plans import PlanSerializer
from fleet.usage.store import store
from fleet.usage.windows import DAY

DAYS = 30
KEYS, MEMBERS, TENANTS = 5000, 500, 20
ALIASES, DESTINATIONS, ENDPOINTS_EACH = 12, 8, 4
_BATCH = 1000
_POPULARITY = list(accumulate(1 / rank for rank in range(1, KEYS + 1)))  # Zipf's law
_CAUSES = {"evicted": "evicted", "rerouted": "rerouted", "time_or_id": "prompt_changed"}
_CLOCK = Change(kind="time_or_id", message=0, start=0, end=40, repeated_tokens=900)
_CLIENTS = ("OpenAI/Python 2.8.1", "Anthropic/Python 0.75.0", "curl/8.5.0")


def fill(requests: int) -> None:
    """A database that is already filled only catches up with the clock."""
    gap = DAYS * DAY / requests
    if not models.DevKey.objects.exists():
        _configure()
        _deploy_and_plan()
        midnight = time.time() // DAY * DAY
        _serve(midnight - DAY, midnight, gap)
        _copy_back(DAYS - 1)
    newest = models.RequestRecord.objects.aggregate(at=Max("at"))["at"].timestamp()
    _serve(newest + gap, time.time(), gap)


def _url(destination: int, endpoint: int) -> str:
    return f"http://127.0.0.1:{9000 + 10 * destination + endpoint}"


def _configure() -> None:
    with config_transaction():
        models.UsageSettings(pk=1, price_per_million_tokens=0.2, retention_days=400).save()
        destinations = [
            models.Destination.objects.create(
                name=f"pool-{number}",
                engine="vllm",
                endpoints=[_url(number, each) for each in range(ENDPOINTS_EACH)],
            )
            for number in range(DESTINATIONS)
        ]
        for number in range(ALIASES):
            alias = models.ModelAlias.objects.create(name=f"model-{number}", input_price=0.2)
            alias.rules.create(destination=destinations[number % DESTINATIONS])
        tenants = [
            models.Tenant.objects.create(name=f"team-{number}", budget=1000)
            for number in range(TENANTS)
        ]
        members = []
        for number in range(MEMBERS):
            members.append(models.User.objects.create(username=f"dev-{number}", role="member"))
            members[-1].tenants.add(tenants[number % TENANTS])
        for number in range(1, KEYS + 1):
            tenant, owner = tenants[number % TENANTS], members[number % MEMBERS]
            models.DevKey.issue(pk=number, name=f"key-{number}", tenant=tenant, owner=owner)


def _deploy_and_plan() -> None:
    """Adds a deployment and a capacity plan, so that their pages can be timed."""
    lines = (b'{"hash_ids": [%d, %d]}\n' % (turn % 7, 7 + turn % 91) for turn in range(500))
    for serializer in (
        DeploymentSerializer(data={"name": "hosted", "model": "org/model", "replicas": 4}),
        PlanSerializer(data={"trace": SimpleUploadedFile("trace.jsonl", b"".join(lines))}),
    ):
        serializer.is_valid(raise_exception=True)
        with config_transaction():
            serializer.save()
    run_waiting_plans()


def _serve(since: float, until: float, gap: float) -> None:
    rng = random.Random(since)
    moments = [since + number * gap for number in range(int((until - since) / gap) + 1)]
    for first in range(0, len(moments), _BATCH):
        store([_request(at, rng) for at in moments[first : first + _BATCH] if at < until])


def _request(at: float, rng: random.Random) -> models.RequestRecord:
    [key] = rng.choices(range(1, KEYS + 1), cum_weights=_POPULARITY)
    alias = (key + rng.randrange(3)) % ALIASES
    url = _url(alias % DESTINATIONS, rng.randrange(ENDPOINTS_EACH))
    prompt, reply = 50 + int(rng.lognormvariate(8, 1)), int(rng.lognormvariate(5, 1))
    cause = rng.choice(list(_CAUSES)) if rng.random() < 0.1 + key % 5 / 20 else ""
    cached = int(prompt * (rng.uniform(0, 0.3) if cause else rng.uniform(0.8, 1)))
    ttft_ms = rng.lognormvariate(3.3, 0.6) + 0.1 * (prompt - cached)
    spans = [Span("reused", 0, 3, cached), Span("lost" if cause else "new", 4, 4, prompt - cached)]
    chosen = CandidateScore(url=url, standing="chosen")
    change = _CLOCK if cause == _CLOCK.kind else None
    return models.RequestRecord(
        request_id=f"req-{rng.getrandbits(96):024x}",
        at=datetime.fromtimestamp(at, UTC),
        dev_key=key,
        tenant=f"team-{key % TENANTS}",
        api="chat/completions",
        model=f"model-{alias}",
        model_alias=f"model-{alias}",
        destination=f"pool-{alias % DESTINATIONS}",
        endpoint=url,
        status=200 if rng.random() < 0.995 else 502,
        stream=True,
        prompt_tokens=prompt,
        cached_tokens=cached,
        completion_tokens=reply,
        ttft_ms=ttft_ms,
        duration_ms=ttft_ms + 20 * reply,
        user_agent=rng.choice(_CLIENTS),
        miss_reason=_CAUSES.get(cause),
        miss_cause=cause,
        lost_tokens=prompt - cached if cause else 0,
        diagnosis=msgspec.to_builtins(Diagnosis(spans=spans, considered=[chosen], change=change)),
    )


def _copy_back(days: int) -> None:
    table = models.RequestRecord._meta.db_table
    indexes = _sql(
        "SELECT name, sql FROM sqlite_master WHERE tbl_name = %s AND sql LIKE 'CREATE INDEX%%'",
        table,
    )
    with transaction.atomic():
        for name, _ in indexes:  # building an index is faster than growing it
            _sql(f'DROP INDEX "{name}"')
        _copy(models.RequestRecord, days, request_id="{day} || request_id", at=_earlier("at"))
        _copy(models.MissTally, days, hour=_earlier("hour"))
        _copy(models.Rollup, days, f"step >= {DAY // 4}", start=f"start - {{day}} * {DAY}")
        for _, creation in indexes:
            _sql(creation)
    _sql("PRAGMA wal_checkpoint(TRUNCATE)")


def _earlier(column: str) -> str:
    return f"date({column}, '-{{day}} days') || substr({column}, 11)"


def _copy(model: type[Model], days: int, where: str = "TRUE", **changed: str) -> None:
    table = model._meta.db_table
    columns = [str(field.column) for field in model._meta.concrete_fields if not field.primary_key]
    names = ", ".join(f'"{column}"' for column in columns)
    values = ", ".join(changed.get(column, f'"{column}"') for column in columns)
    [(last,)] = _sql(f"SELECT max(id) FROM {table}")
    for day in range(days, 0, -1):
        copies = f"SELECT {values.format(day=day)} FROM {table} WHERE id <= %s AND {where}"
        _sql(f"INSERT INTO {table} ({names}) {copies}", last)


def _sql(statement: str, *parameters: Any) -> list[tuple[Any, ...]]:
    with connection.cursor() as cursor:
        cursor.execute(statement, parameters or None)
        return list(cursor.fetchall())
