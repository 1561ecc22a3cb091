"""What refers to an object follows it, and what cannot work is named, over REST and in the file."""

from tests.fleet.control import BACKEND, catalog, worker_runs


def test_a_keys_models_follow_an_alias_through_its_whole_life(api):
    key = f"dev_keys/{api.create('dev_keys', name='bot', models=['chat', 'gpt-*'])['id']}"
    alias = f"model_aliases/{api.create('model_aliases', name='chat')['id']}"
    api.patch(alias, name="talk")
    assert catalog().keys[0].models == ("talk", "gpt-*")
    api.call("DELETE", alias)
    assert api.get(key)["models"] == ["talk", "gpt-*"]
    assert api.patch(key, models=["other"])["models"] == ["other"]
    assert api.list("audit_log")[0]["after"] == {"models": ["other"]}


def test_a_rule_follows_its_key_to_another_tenant(api):
    key = api.create("dev_keys", name="bot", tenant="acme")["id"]
    api.create("routing_rules", **BACKEND, tenant="acme", dev_key=key)
    api.patch(f"dev_keys/{key}", tenant="globex")
    assert api.get(f"routing_rules/preview?dev_key={key}&model=llama")["model_alias"] == "llama"


def test_what_is_unlikely_to_work_is_saved_with_a_warning(api):
    api.create("routing_rules", **BACKEND | {"model_alias": "chat"})
    worker_runs("local")
    assert "warnings" not in api.create("dev_keys", name="k", tenant="acme", models=["ch*"])
    for path, body, said in (
        ("dev_keys", {"name": "k", "models": ["caht"]}, "Did you mean “chat”?"),
        ("dev_keys", {"name": "k", "expires_at": "2020-01-01T00:00"}, "is in the past"),
        ("routing_rules", BACKEND | {"tenant": "acmee"}, "Did you mean “acme”?"),
        ("deployments", {"name": "a", "model": "m", "worker": "Local"}, "Did you mean “local”?"),
        ("deployments", {"name": "b", "model": "m", "options": {"kv_tokens": 32}}, "write 32k"),
    ):
        [warning] = api.create(path, **body)["warnings"]
        assert said in warning
    tiny = {"name": "c", "model": "m", "options": {"kv_tokens": 4}}
    assert "write 4k" in api.call("POST", "deployments", tiny).body["options"]["kv_tokens"][0]


def test_a_file_is_judged_once_all_of_it_is_applied(api):
    document = {
        "dev_keys": [{"name": "k", "models": ["llama", "lama"], "rpm": "4k"}],
        "routing_rules": [BACKEND],
        "usage": {"price_per_million_tokens": "2.000"},
    }
    [warning] = api.call("POST", "configuration", document).body["warnings"]
    assert warning.startswith("dev_keys: k: No alias matches “lama”")
    assert catalog().keys[0].rpm == 4000
    assert api.get("usage/settings")["price_per_million_tokens"] == 2


def test_an_unknown_filter_is_refused_on_every_path(api):
    for path, operations in api.get("openapi.json")["paths"].items():
        if "get" in operations:
            path = path.removeprefix("/api/v1/").replace("{id}", "1")
            reply = api.call("GET", f"{path}?tennant=acme")
            assert (reply.status, list(reply.body)) == (400, ["tennant"]), path
    assert "tenant" in api.call("GET", "requests?tennant=acme").body["tennant"][0]
    assert api.list("audit_log?kind=dev_key&limit=5") == []
