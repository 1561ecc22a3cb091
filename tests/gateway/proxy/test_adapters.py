"""An engine's LoRA adapters are models of their own, beside its base model."""

import json

import pytest

from bus.catalog import Rule
from tests.gateway.rig import prose
from tests.messages import user
from tests.parts import eventually


def only_listed_models(body):
    missing = {"error": {"message": "The model does not exist."}}
    return None if body["model"] in ("base", "sql") else (404, missing)


@pytest.mark.parametrize(
    ("engine", "sent"),
    [("vllm", ["base", "base", "sql", "sql"]), ("sglang", ["chat", "other", *["base:sql"] * 2])],
)
async def test_an_adapter_is_reached_by_name_and_has_a_cache_of_its_own(rig, engine, sent):
    cards = [{"id": "base", "parent": None}, {"id": "sql", "parent": "base"}]
    listing = json.dumps({"data": [card | {"owned_by": engine} for card in cards]})
    respond = only_listed_models if engine == "vllm" else None
    await rig.start(owned_by=engine, pages={"/v1/models": (200, listing)}, respond=respond)
    upstream = {"chat": "", "other": "", "sql": "", "reports": "sql"}
    rules = tuple(
        Rule(id=number, model_alias=alias, destination="pool", upstream_model=name)
        for number, (alias, name) in enumerate(upstream.items())
    )
    await rig.publish(aliases=tuple(upstream), rules=rules)
    await eventually(lambda: all(endpoint.adapters for endpoint in rig.state.endpoints))

    names, is_held = [], []
    for alias in upstream:
        answer = await rig.post({"model": alias, "messages": [user(prose("long", 2000))]})
        assert answer.status == 200
        names.append(rig.engines[0].requests[-1].body["model"])
        is_held.append((await rig.served(answer)).considered[0].held_tokens > 0)
    assert names == sent
    assert is_held == [False, True, False, True]
