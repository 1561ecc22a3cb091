"""Every change is logged with who made it, and no secret is."""

from datetime import timedelta

from django.apps import apps
from django.db import connection
from django.db.models import F
from django.test.utils import CaptureQueriesContext

from fleet.audit import log
from fleet.audit.snapshot import WATCHED
from fleet.catalog.publish import config_transaction
from fleet.models import ApiToken, AuditEntry, Destination, DevKey, User
from tests.fleet.control import BACKEND, OUTSIDE, PASSWORD
from tests.fleet.people import add_user

NOT_CONFIGURATION = {
    "AllowedModel",
    "SavedState",
    *("Alert", "WebhookMessage"),
    "Submission",
    *("AuditEntry", "Installation", "PasswordAttempt", "PinCopy"),
    *("MissTally", "Plan", "PrefillFit", "RequestRecord", "Rollup", "Spending"),
}


def latest(api, *fields):
    return tuple(api.list("audit_log?limit=1")[0][field] for field in fields)


def test_every_model_is_watched_or_known_not_to_be_configuration():
    watched = {each.objects.model.__name__ for each in WATCHED}
    stored = {model.__name__ for model in apps.get_app_config("fleet").get_models()}
    assert stored - watched == NOT_CONFIGURATION


def test_rest_pages_and_commands_are_logged_alike(api, console):
    key = api.create("dev_keys", name="bot", rpm=10)["id"]
    assert latest(api, "user", "token", "via", "action") == ("admin", "admin", "api", "created")
    console.post(f"/keys/{key}/", {"name": "bot", "tenant": "default", "rpm": "20"})
    assert latest(api, "user", "token", "via") == ("admin", "", "console")
    assert latest(api, "kind", "name", "before", "after") == (
        *("dev_key", "bot"),
        *({"rpm": 10}, {"rpm": 20}),
    )
    with config_transaction(), config_transaction():
        DevKey.objects.update(rpm=None)
    assert latest(api, "user", "via", "after") == ("", "command", {"rpm": None})
    api.call("DELETE", f"dev_keys/{key}")
    assert latest(api, "action", "after") == ("deleted", None)
    assert len(api.list("audit_log?kind=dev_key&name=BO")) == 4


def test_side_effects_are_logged_and_non_changes_are_not(api):
    AuditEntry.objects.all().delete()
    api.create("routing_rules", **BACKEND)
    api.create("routing_rules", **BACKEND)
    destination = f"destinations/{Destination.objects.get().pk}"
    assert api.call("DELETE", destination).status == 409
    assert api.call("PATCH", destination, {"engine": "nonsense"}).status == 400
    api.patch(destination, name="renamed")
    assert [str(entry) for entry in AuditEntry.objects.order_by("id")] == [
        "created destination gpus",
        "created model_alias llama",
        "created routing_rule llama → gpus",
        "changed destination renamed",
    ]


def test_an_act_that_changes_no_row_is_logged(api):
    api.call("POST", "cache/flush", {})
    assert latest(api, "action", "user") == ("flushed", "admin")


def test_no_secret_or_hash_of_one_is_logged(api, console):
    made = api.create("destinations", name="d", endpoints=[OUTSIDE], api_key="first-upstream")
    api.patch(f"destinations/{made['id']}", api_key="second-upstream")
    assert latest(api, "before", "after") == ({"api_key": "(hidden)"}, {"api_key": "(changed)"})
    key = api.create("dev_keys", name="k")
    secrets = [
        *("first-upstream", "second-upstream", PASSWORD, key["key"]),
        api.call("POST", f"dev_keys/{key['id']}/rotate", {}).body["key"],
        api.create("api_tokens", name="t")["token"],
    ]
    api.patch(add_user(api, "ada", "admin"), password=PASSWORD)
    for model, column in (
        (Destination, "encrypted_api_key"),
        (DevKey, "digest"),
        (ApiToken, "digest"),
        (User, "password"),
    ):
        secrets += model.objects.values_list(column, flat=True)
    everything = str(list(AuditEntry.objects.values())) + console.get("/audit/").text
    assert [secret for secret in secrets if secret in everything] == []


def test_the_log_is_paged_and_cannot_be_edited(api):
    for name in "abc":
        api.create("model_aliases", name=name)
    first = api.get("audit_log?kind=model_alias&limit=2")
    rest = api.list(first["next"].partition("/api/v1/")[2])
    assert [entry["name"] for entry in first["results"] + rest] == ["c", "b", "a"]
    for method in ("PATCH", "DELETE"):
        assert api.call(method, f"audit_log/{rest[0]['id']}", {}).status == 405


def test_retention_bounds_the_log_by_age_and_by_size(api, monkeypatch):
    AuditEntry.objects.update(at=F("at") - log.RETENTION - timedelta(seconds=1))
    api.create("model_aliases", name="a")
    assert [entry["name"] for entry in api.list("audit_log")] == ["a"]
    monkeypatch.setattr(log, "MAX_ENTRIES", 2)
    for name in "bcd":
        api.create("model_aliases", name=name)
    assert [entry["name"] for entry in api.list("audit_log")] == ["d", "c"]


def test_pages_keep_names_as_text_and_their_queries_fixed(api, console):
    def queries():
        with CaptureQueriesContext(connection) as run:
            for path in ("/audit/", "/people/", "/tokens/", "/audit/?name=%00&page=x"):
                assert "<script>alert" not in console.get(path).text
        return len(run)

    few = queries()
    for n in range(5):
        add_user(api, f"user{n}", "admin")
        api.create("api_tokens", name=f"<script>alert({n})</script>")
    assert queries() == few
