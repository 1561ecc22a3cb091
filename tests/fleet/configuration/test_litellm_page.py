"""The manual's translation of a LiteLLM file is applied, and serves what that file describes."""

import re
from pathlib import Path
from string import Template

import pytest
import yaml

from ace_fleet.configuration import yaml_file
from fleet.clients.bus import fleet_secret
from gateway.endpoints.discovery import addresses
from gateway.routing.rules import RoutingTable, in_order
from tests.fleet.control import catalog

MANUAL = Path(__file__).parents[3] / "docs" / "user"
VARIABLES = {"AZURE_API_KEY": "azure-key", "OPENAI_API_KEY": "openai-key"}
VARIABLES["SLACK_WEBHOOK_URL"] = "http://127.0.0.1:9/hook"


def examples(page):
    return re.findall(r"```yaml\n(.*?)```", (MANUAL / page).read_text(), re.S)


def apply(api, text):
    document = yaml_file.read(Template(text).substitute(VARIABLES).encode()).document
    reply = api.call("POST", "configuration", document)
    assert (reply.status, reply.body.get("warnings")) == (200, []), reply
    return reply.body


def test_the_example_serves_what_litellms_file_describes(api):
    theirs, ours = examples("litellm.md")
    [key] = apply(api, ours)["new_keys"]
    assert apply(api, ours)["changes"] == []
    table, known = RoutingTable(catalog()), list(addresses(catalog(), (), {}, fleet_secret()))

    def route(model):
        rules = in_order(table.rules(table.key(key["key"], 0), model), b"")
        return [
            (r.upstream_model, a) for r in rules for a in known if a.destination == r.destination
        ]

    entries = yaml.safe_load(theirs)["model_list"]
    for entry, (model, address) in zip(entries, route("coder"), strict=True):
        assert entry["litellm_params"]["model"].partition("/")[2] == model
        assert address.url.startswith(entry["litellm_params"]["api_base"].removesuffix("/v1"))
    [(_, azure)] = route("gpt")
    assert (azure.engine, azure.credential) == ("azure", "azure-key")
    assert (azure.query, azure.headers) == ("api-version=2024-10-21", (("x-team", "platform"),))
    price = entries[0]["model_info"]["input_cost_per_token"] * 1e6
    assert api.list("model_aliases")[0]["input_price"] == pytest.approx(price)


def test_the_example_of_a_cloud_is_applied(api):
    apply(api, *examples("clouds.md"))
    engines = [address.engine for address in addresses(catalog(), (), {}, fleet_secret())]
    assert engines == ["auto", "openai-cloud"]
