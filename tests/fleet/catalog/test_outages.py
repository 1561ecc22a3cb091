"""SQL is the truth, and Redis catches up with it by itself."""

import pytest
from django.db import OperationalError

from bus.catalog import Catalog
from bus.topics import CATALOG
from fleet.deployments import reconcile
from tests.fleet.control import BACKEND, bus, catalog
from tests.parts import wait_for


def test_a_key_revoked_while_redis_is_down_is_in_force_once_it_returns(
    fragile_redis, api, background
):
    kept, revoked = (api.create("dev_keys", name=name)["id"] for name in ("kept", "revoked"))
    fragile_redis.stop()
    reply = api.call("DELETE", f"dev_keys/{revoked}")
    assert (reply.status, reply.body["in_force"]) == (202, False)
    assert "not yet in force" in reply.body["warning"]
    fragile_redis.start()
    assert [key.id for key in wait_for(catalog).keys] == [kept]


def test_only_what_gateways_must_learn_waits_for_redis(fragile_redis, api, console):
    rule = api.create("routing_rules", **BACKEND)["id"]
    fragile_redis.stop()
    assert api.call("PATCH", f"routing_rules/{rule}", {"weight": 2}).body["in_force"] is False
    assert "in_force" not in api.call("PATCH", "usage/settings", {"currency": "CHF"}).body
    saved = console.post("/settings/usage/", {"currency": "€", "retention_days": 7}, follow=True)
    assert "Saved the price" in saved.text


def test_reading_works_without_redis_and_commands_say_that_it_is_away(fragile_redis, api, console):
    api.create("routing_rules", **BACKEND)
    fragile_redis.stop()
    assert not api.list("endpoints")[0]["healthy"]
    assert "gpus" in console.get("/settings/fleet/").text
    assert api.call("POST", "cache/flush").status == 503
    assert "not yet in force" in console.post("/aliases/new/", {"name": "a"}, follow=True).text


def test_a_catalog_newer_than_a_restored_database_is_replaced(api, background):
    api.create("model_aliases", name="restored")
    bus(lambda link: link.publish(CATALOG, [Catalog(version="later", aliases=("lost",))]))
    wait_for(lambda: catalog().aliases == ("restored",))


@pytest.mark.parametrize("failure", [OperationalError, KeyError])
def test_publishing_resumes_after_a_lost_database_or_a_bug(server, monkeypatch, failure):
    failures = []

    def fail(live_workers, lost_workers):
        failures.append(live_workers)
        raise failure

    with monkeypatch.context() as outage:
        outage.setattr(reconcile, "misplaced", fail)
        server.start_background()
        wait_for(lambda: len(failures) > 1)
        assert catalog() is None
    wait_for(catalog)
