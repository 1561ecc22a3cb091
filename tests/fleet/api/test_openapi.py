"""The OpenAPI description is valid, complete, and generated without a warning."""

import json
import re

import jsonschema
from drf_spectacular.drainage import GENERATOR_STATS
from drf_spectacular.validation import validate_schema

from tests.fleet.access.test_every_route import ROUTES
from tests.fleet.control import BACKEND, gateway_sees, worker_runs


def test_the_schema_describes_every_path_with_no_warning(api, capsys):
    GENERATOR_STATS.reset()
    schema = api.get("openapi.json")
    assert not GENERATOR_STATS, capsys.readouterr().err
    validate_schema(schema)
    described = {re.sub(r"\{.*?\}", "1", path) for path in schema["paths"]}
    served = {path for path in ROUTES if path.startswith("/api/")}
    assert served - described == {"/api/v1/", "/api/v1/openapi.json"}
    shapes = schema["components"]["schemas"]
    assert shapes["DestinationRequest"]["required"] == ["endpoints", "name"]
    assert "api_key" in shapes["DestinationRequest"]["properties"]
    assert "api_key" not in shapes["Destination"]["properties"]
    assert '"asleep"' in json.dumps(shapes)


def allowing_null(shape):
    """OpenAPI's `nullable`, in the terms of JSON Schema."""
    return {"anyOf": [shape, {"type": "null"}]} if shape.get("nullable") else shape


def test_real_replies_fit_their_description(api):
    api.create("routing_rules", **BACKEND)
    api.create("dev_keys", name="k")
    api.create("deployments", name="local", model="m")
    gateway_sees()
    worker_runs("worker", state="loading")
    schema = json.loads(json.dumps(api.get("openapi.json")), object_hook=allowing_null)
    checked = set()
    for path, operations in schema["paths"].items():
        content = operations.get("get", {}).get("responses", {}).get("200", {}).get("content", {})
        if "application/json" not in content or "{" in path or "exports" in path:
            continue
        reply = api.call("GET", path.removeprefix("/api/v1/"))
        if reply.status != 400:  # it needs a query
            shape = content["application/json"]["schema"] | {"components": schema["components"]}
            jsonschema.Draft202012Validator(shape).validate(reply.body)
            checked.add(path.removeprefix("/api/v1/"))
    assert {"dev_keys", "endpoints", "workers", "audit_log", "usage"} <= checked
