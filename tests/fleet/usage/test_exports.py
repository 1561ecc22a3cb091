"""CSV holds every row once, and nothing in it is a formula."""

import csv
import io
from urllib.request import Request, urlopen

from django.utils import timezone

from fleet.usage.store import store
from tests.fleet.control import TOKEN
from tests.fleet.records import served, store_a_miss_and_a_hit


def download(server, path):
    headers = {"Authorization": f"Bearer {TOKEN}"}
    with urlopen(Request(f"{server.url}/api/v1/exports/{path}", headers=headers)) as reply:
        assert reply.headers["Transfer-Encoding"] == "chunked"
        return list(csv.DictReader(io.StringIO(reply.read().decode("utf-8-sig"), newline="")))


def test_requests_of_one_moment_survive_the_cut_between_batches(server):
    now = timezone.now()
    store([served(at=now, request_id=f"r{number}", dev_key=number % 2) for number in range(1100)])
    store([served(ago=7200)])
    rows = download(server, "requests.csv?window=1h")
    assert [row["request_id"] for row in rows] == [f"r{number}" for number in range(1100)]
    assert len(download(server, "requests.csv?dev_key=0")) == 550


def test_formulas_stay_text_and_unknown_stays_empty(server):
    store([served(tenant="=1+1", model="a;@b", user_agent=' +"é",\nx', cached_tokens=None)])
    [row] = download(server, "requests.csv")
    assert (row["tenant"], row["model"], row["user_agent"]) == ("'=1+1", "a;'@b", '\' +"é",\nx')
    assert row["cached_tokens"] == ""
    [row] = download(server, "usage.csv?by=tenant")
    assert (row["tenant"], row["hit_rate"], row["unreported"]) == ("'=1+1", "", "1")


def test_a_request_says_why_it_missed(server):
    store([served(miss_reason="prompt_changed", miss_cause="time_or_id", lost_tokens=900)])
    [row] = download(server, "requests.csv")
    assert (row["miss_reason"], row["miss_cause"]) == ("prompt_changed", "time_or_id")
    assert row["lost_tokens"] == "900"


def test_usage_has_a_row_for_each_key_and_day(server, api):
    key = api.create("dev_keys", name="bot")
    api.patch("usage/settings", price_per_million_tokens=10)
    for days in (0, 3):
        store_a_miss_and_a_hit(ago=days * 86_400, dev_key=key["id"])
    rows = download(server, "usage.csv?window=30d&by=dev_key")
    shown = [(row["name"], row["hit_rate"], row["estimated_cost_saved"]) for row in rows]
    assert shown == [("bot", "0.45", "0.009")] * 2


def test_requests_name_their_key_after_the_columns_of_the_first_release(server, api):
    key = api.create("dev_keys", name="=bot")["id"]
    store([served(ago=1, dev_key=key), served(dev_key=key + 1, status=499, cached_tokens=None)])
    named, stopped = download(server, "requests.csv")
    assert ",".join(named).startswith(
        "request_id,at,dev_key,tenant,api,model,model_alias,destination,endpoint,status,stream,"
        "prompt_tokens,cached_tokens,completion_tokens,ttft_ms,duration_ms,user_agent,"
        "miss_reason,miss_cause,lost_tokens,"
    )
    assert (named["dev_key"], named["dev_key_name"]) == (str(key), "'=bot")
    assert (named["tokens_estimated"], stopped["tokens_estimated"]) == ("False", "True")
    assert stopped["dev_key_name"] == f"Key {key + 1}"


def test_a_replica_is_one_member_under_its_name_and_each_of_its_urls(server, api):
    before, after = "http://127.0.0.1:4001", "http://127.0.0.1:4002"
    store([served(ago=60, endpoint=before, replica="local-0"), served(endpoint="http://outside")])
    store([served(endpoint=after, replica="local-0")])
    rows = api.list("usage/breakdown?by=endpoint")
    assert [(row["member"], row["name"], row["figures"]["requests"]) for row in rows] == [
        (after, "local-0", 2),
        ("http://outside", "http://outside", 1),
    ]
    for endpoint in (before, after, "local-0"):
        assert api.get(f"usage?endpoint={endpoint}")["totals"]["requests"] == 2
        assert len(download(server, f"requests.csv?endpoint={endpoint}")) == 2
    assert [len(api.list(f"requests?endpoint={each}")) for each in ("local-0", after)] == [2, 1]
