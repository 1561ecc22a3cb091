"""A bad request gets a JSON reply that names the cause, and changes nothing."""

from fleet.catalog.publish import build_catalog
from tests.fleet.control import BACKEND, OUTSIDE

DESTINATION = {"name": "d", "endpoints": [OUTSIDE]}
DEPLOYMENT = {"name": "d", "model": "m"}
VALID = {
    "destinations": DESTINATION,
    "model_aliases": {"name": "a"},
    "routing_rules": BACKEND | {"destination": "new"},
    "dev_keys": {"name": "k"},
    "deployments": DEPLOYMENT,
    "cache/flush": {},
}
BAD_VALUES = {
    "destinations": {
        "name": ["", " ", None, "a\0b", "a\nb", "\ud800", "x" * 201, [], "gpus"],
        "endpoints": [[], None, OUTSIDE, ["ftp://h"], [None], [{}], [OUTSIDE] * 257],
        "engine": ["other", [], None, "\ud800"],
        "api_key": ["a\r\nb", "ключ"],
        "kv_capacity_tokens": [0, -1, 10**30, "many", 1.5],
        "endpoint": [OUTSIDE],
    },
    "model_aliases": {"name": ["llama", {}]},
    "routing_rules": {
        "endpoint": ["http://", "a b"],
        "weight": [-1, 10**20],
        "priority": ["first"],
        "dev_key": [999_999, 10**30, "x", True, []],
    },
    "dev_keys": {
        "rpm": [0, True],
        "models": ["llama", [""]],
        "expires_at": ["soon", 5, "0001-01-01T00:00:00+14:00"],
        "skills": [{"other": True}, {"prefix_kv_cache": "perhaps"}, "on"],
    },
    "deployments": {
        "name": ["gpus"],
        "replicas": [-1, 10**6],
        "runtime": ["other"],
        "options": [{"other": 1}, {"kv_tokens": 0}, {"dtype": "int3"}, {"dtype": "\ud800"}, []],
    },
    "cache/flush": {"destination": ["unknown"], "tenant": ["unknown"]},
}


def test_a_bad_field_is_named_and_nothing_is_stored(api):
    api.create("routing_rules", **BACKEND)
    before = build_catalog()
    for path, fields in BAD_VALUES.items():
        for field, values in fields.items():
            for value in values:
                reply = api.call("POST", path, VALID[path] | {field: value})
                assert (reply.status, list(reply.body)) == (400, [field]), (path, value, reply)
    assert build_catalog() == before


def test_an_unknown_destination_needs_an_endpoint(api):
    reply = api.call("POST", "routing_rules", {"model_alias": "a", "destination": "nowhere"})
    assert "`endpoint`" in reply.body["destination"][0]
    assert api.list("model_aliases") == []


def test_a_body_that_is_no_object_says_why(api):
    causes = {b"{": "not valid", b"[]": "object", b"[" * 10**5: "deeply", b" " * 2**21: "larger"}
    for body, cause in causes.items():
        reply = api.call("POST", "dev_keys", body)
        assert reply.status == 400
        assert cause in reply.body["detail"]


def test_a_body_saved_with_a_bom_is_read(api):
    assert api.call("POST", "dev_keys", '{"name": "k"}\r\n'.encode("utf-8-sig")).status == 201


def test_what_does_not_exist_is_a_json_404(api):
    ids = ("dev_keys/7", f"dev_keys/{10**30}", "endpoints/7", "requests/a%00")
    for path in ("nothing", *ids, "dev_keys?cursor=cD14", "requests?cursor=cD14"):
        reply = api.call("GET", path)
        assert (reply.status, list(reply.body)) == (404, ["detail"])
