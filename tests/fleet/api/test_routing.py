"""Destinations, endpoints, aliases and rules over REST."""

from tests.fleet.control import BACKEND, OUTSIDE, catalog, gateway_sees


def test_one_call_makes_destination_alias_and_rule_and_publishes_them(api):
    rule = api.create("routing_rules", **BACKEND)
    published = catalog()
    assert [(d.name, d.endpoints) for d in published.destinations] == [("gpus", (OUTSIDE,))]
    assert published.aliases == ("llama",)
    assert [(r.id, r.destination) for r in published.rules] == [(rule["id"], "gpus")]


def test_posting_a_rule_again_adds_the_endpoint_but_no_second_rule(api):
    first = api.create("routing_rules", **BACKEND)
    again = api.create("routing_rules/", **BACKEND | {"endpoint": "127.0.0.1:9002"})
    assert again["id"] == first["id"]
    assert catalog().destinations[0].endpoints == (OUTSIDE, "http://127.0.0.1:9002")


def test_a_rule_can_be_narrowed_and_widened_again(api):
    key = api.create("dev_keys", name="k", tenant="acme")
    path = f"routing_rules/{api.create('routing_rules', **BACKEND)['id']}"
    api.patch(path, tenant="acme", dev_key=key["id"], priority=2)
    assert [(r.tenant, r.dev_key, r.priority) for r in catalog().rules] == [("acme", key["id"], 2)]
    assert "never apply" in api.call("PATCH", path, {"tenant": "other"}).body["dev_key"][0]
    api.patch(path, tenant=None, dev_key=None)
    assert [(r.tenant, r.dev_key, r.priority) for r in catalog().rules] == [(None, None, 2)]


def test_endpoints_as_people_type_them_are_one_endpoint(api):
    typed = [f" {OUTSIDE}/v1/ ", "127.0.0.1:9001", f"\ufeff{OUTSIDE}/"]
    made = api.create("destinations", name=" gpus ", endpoints=typed)
    assert (made["name"], made["endpoints"]) == ("gpus", [OUTSIDE])


def test_an_api_key_is_encrypted_and_never_shown(api, secret):
    made = api.create("destinations", name="d", endpoints=[OUTSIDE], api_key="upstream-secret")
    path = f"destinations/{made['id']}"
    assert "upstream-secret" not in str([made, api.patch(path, engine="vllm"), catalog()])
    assert secret.decrypt(catalog().destinations[0].encrypted_api_key) == "upstream-secret"
    assert not api.patch(path, api_key=None)["has_api_key"]


def test_renaming_reaches_the_rules(api):
    api.create("routing_rules", **BACKEND)
    api.patch(f"destinations/{api.list('destinations')[0]['id']}", name="cluster")
    api.patch(f"model_aliases/{api.list('model_aliases')[0]['id']}", name="org/model:*")
    assert [(r.model_alias, r.destination) for r in catalog().rules] == [("org/model:*", "cluster")]


def test_deleting_what_is_in_use_says_what_uses_it(api):
    rule = api.create("routing_rules", **BACKEND)
    paths = [f"{kind}/{api.list(kind)[0]['id']}" for kind in ("destinations", "model_aliases")]
    for path in paths:
        refusal = api.call("DELETE", path)
        assert refusal.status == 409
        assert f"routing rule {rule['id']} (llama → gpus)" in refusal.body["detail"]
    for path in (f"routing_rules/{rule['id']}", *paths):
        assert api.call("DELETE", path).status == 204
    assert (catalog().destinations, catalog().aliases) == ((), ())


def test_endpoints_add_up_what_gateways_see(api):
    api.create("routing_rules", **BACKEND)
    assert not api.list("endpoints")[0]["healthy"]
    gateway_sees("a", in_flight=2)
    gateway_sees("b", in_flight=3)
    [endpoint] = api.list("endpoints")
    assert (endpoint["url"], endpoint["healthy"], endpoint["in_flight"]) == (OUTSIDE, True, 5)


def test_a_host_name_is_listed_as_its_addresses(api):
    api.create("routing_rules", **BACKEND | {"endpoint": "http://localhost:9001"})
    api.patch(f"endpoints/{api.list('endpoints')[0]['id']}", draining=True)
    gateway_sees(configured_url="http://localhost:9001")
    [address] = api.list("endpoints")
    assert (address["url"], address["draining"]) == (OUTSIDE, True)
    api.patch(f"endpoints/{address['id']}", draining=False)
    assert catalog().draining == ()


def test_draining_is_published_and_ends_with_the_endpoint(api):
    made = api.create("destinations", name="gpus", endpoints=[OUTSIDE])
    assert api.patch(f"endpoints/{api.list('endpoints')[0]['id']}", draining=True)["draining"]
    assert catalog().draining == (OUTSIDE,)
    api.patch(f"destinations/{made['id']}", endpoints=["127.0.0.1:9002"])
    assert catalog().draining == ()


def test_next_leads_through_a_whole_collection(api):
    names = [api.create("model_aliases", name=f"alias-{n}")["name"] for n in range(5)]
    seen, path = [], "model_aliases?limit=2"
    while path:
        page = api.get(path.split("/api/v1/")[-1])
        seen += [alias["name"] for alias in page["results"]]
        path = page["next"]
    assert seen == names
