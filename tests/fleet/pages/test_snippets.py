"""A new key's page connects each client to a model that the key has."""

import html
import json
import re
import shlex
import tomllib

from django.test import override_settings

from fleet.models import DevKey
from tests.fleet.control import BACKEND, gateway_sees


def new_key(console, **fields):
    """The page's snippets, by the first word of their captions."""
    page = console.post("/keys/new/", {"name": f"key {DevKey.objects.count()}", **fields}).text
    found = re.findall(r"<figcaption>(\w+).*?<code>(.*?)</code>", page, re.DOTALL)
    return {client: html.unescape(code) for client, code in found}


def model_in(snippets):
    return json.loads(shlex.split(snippets["curl"])[-1])["model"]


def test_snippets_carry_any_alias_intact_and_the_smallest_window(console):
    alias = """it's "$(odd)" \\"""
    console.post("/settings/fleet/", BACKEND | {"model_alias": alias})
    gateway_sees(max_model_len=65_536)
    gateway_sees("another", max_model_len=40_000)
    with override_settings(GATEWAY_URL="https://gateway.example/v1/"):
        snippets = new_key(console)
    secret, words = snippets["Secret"], shlex.split(snippets["curl"])
    assert (words[1], model_in(snippets)) == ("https://gateway.example/v1/chat/completions", alias)
    assert all(secret in code for code in snippets.values())
    for client in ("OpenAI", "Anthropic"):
        assert {alias, secret} <= set(compile(snippets[client], "snippet", "exec").co_consts)
    assert {
        "ANTHROPIC_BASE_URL=https://gateway.example",
        f"ANTHROPIC_MODEL={alias}",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS=40000",
    } <= set(shlex.split(snippets["Claude"].replace("\\\n", "")))
    codex = tomllib.loads(snippets["Codex"])
    assert (codex["model"], codex["model_context_window"]) == (alias, 40_000)
    models = json.loads(snippets["opencode"])["provider"]["ace"]["models"]
    assert models[alias]["limit"] == {"context": 40_000, "output": 10_000}
    assert all("https://gateway.example/v1" in snippets[each] for each in ("Cline", "Open"))
    assert secret not in console.get(f"/keys/{DevKey.objects.get().pk}/").text


def test_a_snippet_never_names_a_model_that_the_key_lacks(console, api):
    assert model_in(new_key(console)) == "YOUR_MODEL"
    api.create("destinations", name="gpus", endpoints=[BACKEND["endpoint"]])
    api.create("routing_rules", model_alias="private", destination="gpus", tenant="default")
    for alias in ("claude-*", "llama", "qwen-large"):
        api.create("routing_rules", model_alias=alias, destination="gpus")
    assert model_in(new_key(console)) == "private"
    assert model_in(new_key(console, tenant="other")) == "llama"
    assert model_in(new_key(console, models="qwen-*")) == "qwen-large"
    assert model_in(new_key(console, models="claude-*")) == "claude-any"
    assert model_in(new_key(console, models="claude-opus")) == "claude-opus"
    assert model_in(new_key(console, models="claude-opus-*")) == "claude-opus-any"


def test_embedding_and_rerank_models_get_snippets_of_their_own_and_no_chat(console, api):
    for task in ("embed", "rerank"):
        api.create("deployments", name=task, model="a/b", runtime="vllm", options={"task": task})
        api.create("routing_rules", model_alias=task, destination=task)
    snippets = new_key(console)
    assert set(snippets) == {"Secret", "Embeddings", "Rerank"}
    assert {"embed"} <= set(compile(snippets["Embeddings"], "snippet", "exec").co_consts)
    words = shlex.split(snippets["Rerank"])
    assert words[1].endswith("/v1/rerank")
    assert set(json.loads(words[-1])) == {"model", "query", "documents"}
    assert "/v1/embeddings" in console.get("/models/?name=embed", follow=True).text

    console.post("/settings/fleet/", BACKEND)
    assert model_in(new_key(console)) == "llama"
    playground = console.get("/playground/").text
    assert '<datalist id="aliases"><option value="llama"></datalist>' in playground
