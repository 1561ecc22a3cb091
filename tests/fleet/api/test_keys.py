"""Dev keys and their skills over REST."""

from bus.catalog import Skills
from bus.secret import credential_digest
from tests.fleet.control import BACKEND, catalog


def test_only_the_first_reply_holds_the_secret(api):
    key = api.create("dev_keys", name="bot")
    assert key["key"] not in str([api.get(f"dev_keys/{key['id']}"), api.list("dev_keys")])
    [published] = catalog().keys
    assert published.digest == credential_digest(key["key"])
    assert (published.tenant, published.skills) == ("default", Skills(True, True))


def test_limits_are_published_and_survive_other_changes(api):
    limits = {"rpm": 5, "tpm": 6, "max_concurrent": 7, "expires_at": "2033-05-18T03:33:20Z"}
    made = api.create("dev_keys", name="bot", tenant="acme", models=["llama"], **limits)
    api.patch(f"dev_keys/{made['id']}", rpm=None)
    [key] = catalog().keys
    assert (key.tenant, key.models, key.expires_at) == ("acme", ("llama",), 2_000_000_000)
    assert (key.rpm, key.tpm, key.max_concurrent) == (None, 6, 7)


def test_a_skill_left_out_keeps_its_value(api):
    key = api.create("dev_keys", name="bot")["id"]
    api.call("POST", "dev_key/skills", {"dev_key": key, "skills": {"prefix_kv_cache": False}})
    change = {"dev_key": key, "skills": {"radix_cache_attention": True}}
    expected = {"dev_key": key, "skills": {"prefix_kv_cache": False, "radix_cache_attention": True}}
    assert api.call("POST", "dev_key/skills/", change) == (200, expected)
    assert api.get(f"dev_key/skills?dev_key={key}") == expected
    assert catalog().keys[0].skills == Skills(False, True)


def test_revoking_takes_the_key_and_its_rules_out(api):
    key = api.create("dev_keys", name="bot")["id"]
    api.create("routing_rules", **BACKEND, dev_key=key)
    assert api.call("DELETE", f"dev_keys/{key}").status == 204
    assert (catalog().keys, catalog().rules, api.list("dev_keys")) == ((), (), [])
    assert api.call("GET", f"dev_key/skills?dev_key={key}").status == 400
