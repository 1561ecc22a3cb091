"""End users are filtered, summed and exported as text, within bounds, or kept only as hashes."""

import csv
import io
import random
import time
from pathlib import Path

import pytest
from django.db import connection

from fleet.models import UsageSettings
from fleet.tasks import hash_end_users
from fleet.usage import rollups
from fleet.usage.retention import prune
from fleet.usage.store import store
from fleet.usage.windows import DAY
from tests.fleet.control import TOKEN, catalog, every_row
from tests.fleet.records import served

MARKUP = '=HYPERLINK("x")<script>alert(1)</script>'


def requests_by_end_user(api, window="1h"):
    rows = api.list(f"usage/breakdown?by=end_user&window={window}")
    return {row["member"]: row["figures"]["requests"] for row in rows}


def exported(server, path):
    text = server.get(f"/api/v1/exports/{path}", {"Authorization": f"Bearer {TOKEN}"}).body
    return list(csv.DictReader(io.StringIO(text.lstrip("\ufeff"))))


def test_an_end_user_is_a_filter_a_scope_and_a_column(api, server, console):
    store([served(end_user=name, cost=10**9) for name in ("ada", "ada", MARKUP, None)])
    assert requests_by_end_user(api) == {"ada": 2, MARKUP: 1, "": 1}
    assert [each["end_user"] for each in api.list("requests?end_user=ada")] == ["ada", "ada"]
    assert api.get("usage?end_user=ada")["totals"]["cost"] == 2
    assert len(exported(server, "requests.csv?end_user=ada")) == 2
    for path in "requests.csv", "usage.csv?by=end_user":
        assert {row["end_user"] for row in exported(server, path)} == {"ada", f"'{MARKUP}", ""}
    [record] = [each for each in api.list("requests") if each["end_user"] == MARKUP]
    pages = [("/", {"by": "end_user"}), (f"/requests/{record['id']}/", {})]
    for path, query in *pages, ("/", {"end_user": MARKUP}), ("/requests/", {"end_user": MARKUP}):
        text = console.get(path, query).text
        assert ("&lt;script&gt;" in text, "<script>alert" in text) == (True, False)


def test_a_clients_own_id_finds_its_requests(api, console):
    store([served(client_request_id=name) for name in ("job/1", "job/1", "job/2")])
    assert len(api.list("requests?client_request_id=job/1")) == 2
    page = console.get("/requests/", {"id": " job/1 "}, follow=True)
    assert page.text.count('<th scope="row">') == 2


def test_a_days_sums_are_kept_for_a_bounded_number_of_end_users(api, monkeypatch):
    monkeypatch.setattr(rollups, "MAX_END_USERS", 3)
    store([served(end_user=name) for name in ("x", "y", None)])
    store([served(end_user=name) for name in ("a", "b", "c", "y")])
    store([served(end_user=name) for name in ("a", "d")])
    assert requests_by_end_user(api) == {"x": 1, "y": 2, "a": 2, "(others)": 3, "": 1}
    assert len(api.list("requests?end_user=d")) == 1


def test_hashing_replaces_past_names_and_a_filter_by_name_still_works(api):
    store([served(end_user=name) for name in ("ada@example.com", "bob@example.com", None)])
    api.patch("usage/settings", hash_end_users=True)
    assert catalog().hash_end_users
    store([served(end_user="ada@example.com")])
    hash_end_users()
    assert "example.com" not in repr(every_row())
    [hashed] = {each["end_user"] for each in api.list("requests?end_user=ada@example.com")}
    assert (requests_by_end_user(api)[hashed], len(requests_by_end_user(api))) == (2, 3)
    for name in "ada@example.com", hashed:
        assert api.get(f"usage?end_user={name}")["totals"]["requests"] == 2
        assert len(api.list(f"requests?end_user={name}")) == 2


@pytest.mark.skipif(connection.vendor != "sqlite", reason="reads SQLite's files")
def test_hashing_leaves_no_name_in_the_files(api):
    def names_in_files():
        database = Path(connection.settings_dict["NAME"])
        files = database.parent.glob(f"{database.name}*")
        return sum(file.read_bytes().count(b"@plain.example") for file in files)

    draw = random.Random(1)
    for _ in range(10):
        store([served(end_user=f"{draw.randrange(900)}@plain.example") for _ in range(150)])
    assert names_in_files() >= 1500
    api.patch("usage/settings", hash_end_users=True)
    while not UsageSettings.current().is_all_hashed:
        hash_end_users()
    assert names_in_files() == 0


def test_a_name_does_not_outlast_the_retention(api):
    api.patch("usage/settings", retention_days=2)
    store([served(end_user="long ago", ago=4 * DAY), served(end_user="lately", ago=DAY)])
    prune(time.time())
    assert "long ago" not in repr(every_row())
    assert requests_by_end_user(api, "30d") == {"lately": 1}
    assert api.get("usage?window=30d")["totals"]["requests"] == 2
