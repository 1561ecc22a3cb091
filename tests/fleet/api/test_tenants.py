"""Tenants over REST, in the console and in the configuration file."""

import pytest

from bus.catalog import Prices
from fleet.models import Tenant
from tests.fleet.control import BACKEND, catalog


def published(name):
    return next(each for each in catalog().tenants if each.name == name)


def test_a_tenants_limits_reach_the_gateways(api):
    limits = {"models": ["llama"], "rpm": "1k", "budget": "$12.50", "budget_period": "Week"}
    made = api.create("tenants", name="research", groups=["ml", "ml"], **limits)
    assert (made["groups"], made["budget"], made["max_priority"]) == (["ml"], 12.5, "normal")
    assert any("No alias has a price" in warning for warning in made["warnings"])
    tenant = published("research")
    assert (tenant.models, tenant.rpm, tenant.tpm) == (("llama",), 1000, None)
    assert (tenant.budget, tenant.budget_period) == (12_500_000_000, "week")
    assert api.list("audit_log?kind=tenant")[0]["after"]["models"] == ["llama"]


@pytest.mark.parametrize("budget", [-1, "NaN", True, 1e10, 1e-12, "a lot", "1,125"])
def test_a_bad_budget_is_refused(api, budget):
    for path in ("tenants", "dev_keys"):
        reply = api.call("POST", path, {"name": "t", "budget": budget})
        assert (reply.status, "budget" in str(reply.body)) == (400, True)


def test_cached_input_costs_as_much_as_other_input_until_it_has_a_price(api):
    alias = api.create("model_aliases", name="m", input_price=0.15, output_price="0,6 €")["id"]
    assert catalog().prices == {"m": Prices(150_000_000, 150_000_000, 600_000_000)}
    api.patch(f"model_aliases/{alias}", cached_price=0)
    assert catalog().prices["m"].cached == 0


def test_references_follow_a_rename_and_the_old_name_inherits_nothing(api):
    api.create("routing_rules", **BACKEND, tenant="old")
    api.create("dev_keys", name="k", tenant="old")
    before = published("old")
    api.patch(f"tenants/{Tenant.named('old').pk}", name="new", models=["llama"])
    api.patch(f"model_aliases/{api.list('model_aliases')[0]['id']}", name="chat")
    api.create("tenants", name="old")
    assert (catalog().keys[0].tenant, catalog().rules[0].tenant) == ("new", "new")
    assert (published("new").namespace, published("new").models) == (before.namespace, ("chat",))
    assert published("old").namespace not in (before.namespace, "old")


def test_a_tenant_is_deleted_once_its_keys_are_revoked(api):
    key = api.create("dev_keys", name="bot", tenant="team")["id"]
    path = f"tenants/{Tenant.named('team').pk}"
    refusal = api.call("DELETE", path)
    assert (refusal.status, "bot" in str(refusal.body)) == (409, True)
    api.call("DELETE", f"dev_keys/{key}")
    assert api.call("DELETE", path).status == 204
    assert api.call("DELETE", f"tenants/{Tenant.objects.get(name='default').pk}").status == 409


def test_pruning_keeps_the_tenants_that_listed_keys_name(api):
    api.create("tenants", name="unused")
    document = {
        "tenants": [{"name": "listed", "budget": "5", "groups": ["a"]}],
        "dev_keys": [{"name": "k", "tenant": "implied"}],
    }
    assert api.call("POST", "configuration?prune=true", document).status == 200
    assert api.get("configuration")["tenants"] == [
        {"name": "listed", "groups": ["a"], "budget": 5},
        {"name": "implied"},
    ]


def test_the_form_keeps_a_group_with_commas_whole(console):
    groups = "CN=ml,OU=teams\r\nplatform"
    console.post("/tenants/new/", {"name": "research", "groups": groups, "budget": "0"})
    tenant = Tenant.objects.get(name="research")
    assert (tenant.groups, tenant.budget) == (["CN=ml,OU=teams", "platform"], 0)
    for page in ("/tenants/", f"/tenants/{tenant.pk}/usage/"):
        assert "$0.00 of $0.00" in console.get(page).text
