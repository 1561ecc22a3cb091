"""schemathesis calls every operation of the OpenAPI document: no 500, and no hang.

ACE_FUZZ_EXAMPLES=200 makes the round longer, and random.
"""

import os
import socket

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error

from fleet.maintenance.bootstrap import prepare
from fleet.models import ApiToken
from tests.fleet.control import BACKEND, TOKEN

LONG_ROUND = int(os.environ.get("ACE_FUZZ_EXAMPLES", "0"))
# These reach out: to the URL named, a gateway, or a broker. Other tests cover them.
OUTWARD = r"/destinations/test|/webhooks/.*/test|/playground/"


@pytest.fixture
def no_new_peers(fragile_redis, server, monkeypatch):
    """No gateway or worker follows this Redis, and this process may dial only what it started."""
    connect, strays = socket.socket.connect, []

    def guarded(sock, address):
        if sock.family != socket.AF_UNIX and address[:2] not in ours:
            strays.append(address)
            raise ConnectionRefusedError
        connect(sock, address)

    ours = {("127.0.0.1", server.port), ("127.0.0.1", fragile_redis.port)}
    monkeypatch.setattr(socket.socket, "connect", guarded)
    monkeypatch.setenv("NO_PROXY", "*")
    yield
    assert strays == []


def test_no_generated_call_fails_or_hangs(no_new_peers, server, api):
    api.create("routing_rules", **BACKEND)
    api.create("dev_keys", name="k")
    api.create("deployments", name="local", model="m")
    api.create("cache/pins", model_alias="llama", messages=[{"role": "system", "content": "x"}])
    described = api.get("openapi.json")
    for methods in described["paths"].values():
        for each in methods.values():
            del each["security"]  # or half the calls would only try it without the token
    document = schemathesis.openapi.from_dict(described).exclude(path_regex=OUTWARD)
    operations = [each.ok() for each in document.get_all_operations()]
    statuses = []
    for operation in sorted(operations, key=lambda each: each.method.upper() == "DELETE"):
        statuses += call_often(operation, server.url, api)
    assert len(operations) > 60
    assert {200, 201, 400, 404} <= set(statuses)
    assert 401 not in statuses


def call_often(operation, url, api):
    statuses, stored = [], stored_ids(operation, api)

    @settings(
        max_examples=LONG_ROUND or 3,
        derandomize=not LONG_ROUND,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.one_of(operation.as_strategy(mode) for mode in GenerationMode), st.booleans())
    def call(case, made_up):
        if stored and not made_up:
            case.path_parameters = {"id": stored[0]}
        case.headers = None
        reply = case.call(url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60)
        case.validate_response(reply, checks=[not_a_server_error])
        statuses.append(reply.status_code)
        if not ((token := ApiToken.from_authorization(f"Bearer {TOKEN}")) and token.can_edit):
            prepare(None, TOKEN)  # the call ended its own token

    call()
    return statuses


def stored_ids(operation, api):
    """A generated id hardly ever names an object, and the calls that do are the telling ones."""
    collection, has_id, _ = operation.path.removeprefix("/api/v1/").partition("/{id}")
    return [each["id"] for each in api.list(collection) if "id" in each] if has_id else []
