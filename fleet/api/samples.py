"""The sample bodies of the OpenAPI document, which the API reference sends to this very fleet.

So each must work here and disturb nothing. A sample creates only an object that no client uses,
under a new name, and changes no existing one.
"""

import secrets
import time
from math import inf
from typing import Any

from rest_framework.request import Request

from fleet.catalog.publish import build_catalog
from fleet.clients.gateway import gateway_url
from gateway.routing.rules import RoutingTable


def add_samples(result: dict[str, Any], request: Request, **hook: Any) -> dict[str, Any]:
    """Gives every body a sample, or Swagger UI would make one up from the limits of its fields."""
    posts = _post_samples(gateway_url(request))
    for path, operations in result["paths"].items():
        for method, operation in operations.items():
            if body := operation.get("requestBody"):
                sample = posts.get(path.removeprefix("/api/v1/"), {}) if method == "post" else {}
                for media in body["content"].values():
                    media["example"] = sample
                if form := body["content"].get("multipart/form-data"):
                    form["schema"] = _form_schema(result, form["schema"]["$ref"], sample)
                if method == "patch":
                    body["description"] = "Add the fields to change. Schema lists them."
    return result


def _form_schema(document: dict[str, Any], ref: str, sample: dict[str, Any]) -> dict[str, Any]:
    """Swagger UI fills a form field by field, so each needs its own sample, or an empty one."""
    schema = document["components"]["schemas"][ref.rpartition("/")[2]]
    fields = {
        name: field | {"example": sample.get(name, field.get("default", ""))}
        for name, field in schema["properties"].items()
    }
    return {**schema, "properties": fields}


def _post_samples(own_url: str) -> dict[str, dict[str, Any]]:
    """By path. `own_url` stands in for an engine's URL, so that no other host is called."""
    name = f"example-{secrets.token_hex(2)}"
    routed, team = f"{name}-routed", f"{name}-team"
    key_id, tenant, model = _usable_key()
    return {
        "api_tokens": {"name": name, "role": "read_only"},
        "cache/flush": {"tenant": tenant, "dry_run": True},
        "cache/pins": {
            "name": name,
            "model_alias": model,
            "tenant": tenant,
            "messages": [{"role": "system", "content": "You are an example."}],
            "ttl_seconds": 60,
        },
        "configuration": {"version": 1},
        "deployments": {
            "name": f"{name}-hosted",
            "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "replicas": 0,
        },
        "deployments/check": {"model": "/models/example", "runtime": "auto"},
        "destinations": {"name": name, "endpoints": [own_url]},
        "destinations/test": {"endpoint": own_url},
        "dev_key/skills": {"dev_key": key_id, "skills": {}},
        "dev_keys": {"name": name, "tenant": team, "rpm": 60},
        "model_aliases": {"name": name},
        "password": {"current_password": "", "new_password": ""},  # only the caller can fill it
        "plans": {"name": name, "cache_sizes": [100_000], "engine_counts": [1]},
        "playground/chat": {
            "dev_key": key_id,
            "model": model,
            "messages": [{"role": "user", "content": "Hello"}],
            "max_tokens": 16,
        },
        "playground/samples": {"dev_key": key_id, "model": model},
        "routing_rules": {
            "model_alias": routed,
            "destination": routed,
            "endpoint": own_url,
            "tenant": team,
        },
        "tenants": {"name": name, "rpm": 600},
        "users": {"username": name, "role": "read_only", "password": secrets.token_urlsafe()},
        "webhooks": {"name": name, "url": f"{own_url}/example", "events": ["budget_100"]},
    }


def _usable_key() -> tuple[int, str, str]:
    """The id and tenant of a key that works, and an alias that it may call."""
    catalog = build_catalog()
    routing_table = RoutingTable(catalog)
    for key in catalog.keys:
        aliases = [name for name in routing_table.aliases(key) if name in catalog.aliases]
        if aliases and (key.expires_at or inf) > time.time():
            return key.id, key.tenant, aliases[0]
    return 1, "default", "default"
