"""Paths as clients get them wrong, calls from web pages, and the list of models."""

import pytest

from bus.catalog import Rule
from gateway.routes.paths import is_for_gateway
from gateway.settings import SettingError, Settings

PAGE = "https://chat.example.com"
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,x-stainless-os",
}


async def test_a_wrong_path_is_told_the_right_one(rig):
    await rig.start()
    for path, right in [
        ("/chat/completions", "/v1/chat/completions"),
        ("/v1/v1/messages", "/v1/messages"),
        ("/v1//responses", "/v1/responses"),
        ("/rerank", "/v1/rerank"),
        ("/models", "/v1/models"),
    ]:
        answer = await rig.call("POST", path)
        assert (answer.status, f"Use {right}." in answer.message) == (404, True)
        assert is_for_gateway({"path": path, "headers": [(b"authorization", b"Bearer key")]})
    assert "/v1/chat/completions" in (await rig.get("/v1/audio/speech")).message
    assert (await rig.get("/v1/chat/completions")).status == 405
    for path in ("/", "/api/v1/dev_keys", "/models"):
        assert not is_for_gateway({"path": path, "headers": []})


async def test_rerank_is_also_at_coheres_path(rig):
    engine = await rig.start()
    body = {"model": "chat", "query": "a", "documents": ["b"]}
    assert (await rig.call("POST", "/v2/rerank", json=body)).json["results"]
    assert engine.requests[0].path == "/v1/rerank"


async def test_a_wildcard_is_served_but_not_listed(rig):
    await rig.start()
    wildcard = Rule(id=2, model_alias="claude-*", destination="pool")
    await rig.publish(rules=(*rig.catalog.rules, wildcard))
    assert [card["id"] for card in (await rig.get("/v1/models")).json["data"]] == ["chat"]
    assert (await rig.get("/v1/models/claude-opus")).json["id"] == "claude-opus"


@pytest.mark.parametrize(
    ("origins", "allowed"),
    [("", "*"), (f"http://localhost:3000, {PAGE.upper()}:443/", PAGE), ("none", None)],
)
async def test_pages_of_allowed_origins_may_read_replies(rig, monkeypatch, origins, allowed):
    monkeypatch.setenv("ACE_CORS_ORIGINS", origins)
    await rig.start()
    page = {"Origin": PAGE}
    preflight = await rig.call("OPTIONS", "/v1/chat/completions", "", headers=page | PREFLIGHT)
    assert preflight.status == (204 if allowed else 403)
    if allowed:
        assert "x-stainless-os" in preflight.headers["access-control-allow-headers"]
    body = {"model": "chat", "input": "Hi", "stream": True}
    streamed = await rig.post(body, "responses", headers=page)
    refused = await rig.post(body, "responses", key="wrong", headers=page)
    for answer in (preflight, streamed, refused):
        assert answer.headers.get("access-control-allow-origin") == allowed
        assert "access-control-allow-credentials" not in answer.headers


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("ACE_CORS_ORIGINS", "chat.example.com"),
        ("ACE_STORED_RESPONSES_MB", "-1"),
        ("ACE_STORED_RESPONSES_HOURS", "nan"),
    ],
)
def test_a_setting_that_cannot_work_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SettingError, match=variable):
        Settings.from_environment()
