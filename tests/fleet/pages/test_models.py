"""A model's routes and keys, the list of keys, and where forms return to."""

import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from fleet.endpoints.model_names import missing_model
from fleet.models import DevKey, Tenant
from tests.fleet.control import BACKEND, OUTSIDE, gateway_sees, worker_runs


def listed_keys(console, **query):
    return re.findall(r'/usage/">(.*?)</a>', console.get("/keys/", query).text)


def test_five_hundred_keys_take_no_more_queries_than_two(console, api):
    api.create("routing_rules", **BACKEND)
    paths = "/keys/", "/keys/?q=app&model=llama", "/models/", "/models/?name=llama"

    def queries_with(more_keys):
        for number in range(more_keys):
            DevKey.issue(name=f"app-{number}", tenant=Tenant.named(f"team-{number % 7}"))
        with CaptureQueriesContext(connection) as queries:
            return [console.get(path, follow=True) and len(queries) for path in paths]

    assert queries_with(2) == queries_with(498)


def test_keys_are_found_by_name_tenant_secret_and_model(console, api):
    api.create("routing_rules", **BACKEND | {"model_alias": "claude-*"})
    api.create("routing_rules", **BACKEND)
    bot = api.create("dev_keys", name="Support Bot", tenant="sales", models=["claude-opus"])
    api.create("dev_keys", name="100%", models=["llama"])
    for search in (" bot  SUPPORT ", "sales", bot["key"][-4:], bot["hint"], bot["key"]):
        assert listed_keys(console, q=search) == ["Support Bot"], search
    assert listed_keys(console, q="%") == listed_keys(console, model="llama") == ["100%"]
    assert listed_keys(console, model="claude-*") == ["Support Bot"]
    assert "No key matches" in console.get("/keys/", {"q": "\0nobody"}).text


def test_an_endpoint_is_judged_for_each_model_that_leads_to_it(console, api):
    for alias in ("llama", "qwen"):
        api.create("routing_rules", **BACKEND | {"model_alias": alias})
    gateway_sees(models=("llama", "mistral"))
    [endpoint] = api.list("endpoints")
    assert (endpoint["serving"], "“qwen”" in endpoint["detail"]) == (True, True)
    assert "Model missing" not in console.get("/models/?name=llama", follow=True).text
    assert "Model missing" in console.get("/models/?name=qwen", follow=True).text


def test_a_replica_that_gets_no_requests_is_not_shown_as_ready(console, api):
    worker_runs("worker", state="ready", url=OUTSIDE)
    paths = "/deployments/", "/deployments/{id}/engines/"
    deployment = api.create("deployments", name="local", model="m")

    def states():
        pages = "".join(console.get(path.format(**deployment)).text for path in paths)
        return [*re.findall(r'class="state (\w+)', pages), api.list("endpoints")[0]["state"]]

    gateway_sees(destination="local")
    assert states() == ["ready", "ready", "healthy"]
    gateway_sees(destination="local", healthy=False, problem="stalled")
    assert states() == ["stalled"] * 3
    gateway_sees(destination="local")
    worker_runs("worker", state="stopping", url=OUTSIDE)
    assert states() == ["stopping"] * 3


@pytest.mark.parametrize(
    ("engine", "listed", "alias", "upstream_model", "served"),
    [
        ("vllm", [], "chat", "unlisted", True),
        ("vllm", ["base"], "chat", "", True),
        ("vllm", ["base"], "chat", "Base", False),
        ("vllm", ["base", "lora"], "chat", "", False),
        ("vllm", ["base", "lora"], "lo*", "", True),
        ("llamacpp", ["base.gguf"], "chat", "any", True),
        ("llamacpp", ["one", "two"], "chat", "any", False),
        ("ollama", ["qwen3:latest", "gemma3:1b"], "Qwen3", "", True),
        ("ollama", ["qwen3:latest", "gemma3:1b"], "gemma3", "", False),
    ],
)
def test_a_model_is_missing_only_where_the_engine_would_refuse_its_name(
    engine, listed, alias, upstream_model, served
):
    assert (not missing_model(engine, listed, alias, upstream_model)) == served


def test_a_form_returns_only_to_a_page_of_the_console(console):
    backs = {"/models/?page=2": "/models/?page=2", "//example.net/": "/aliases/"}
    backs |= dict.fromkeys(("/\\example.net", "javascript:alert(1)"), "/aliases/")
    for number, (back, reached) in enumerate(backs.items()):
        reply = console.post("/aliases/new/", {"name": number}, query_params={"back": back})
        assert reply.url == reached
