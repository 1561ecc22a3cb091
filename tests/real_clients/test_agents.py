"""Each client, set up by its recipe, finishes a tool loop and a resumed turn."""

import json
import shlex
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from bus.catalog import Rule
from fleet.pages import recipes
from gateway.apis.tool_set import DISPATCHER
from tests.mock_engine import render
from tests.real_clients import vault_server
from tests.real_clients.conftest import NODE_MODULES, WINDOW
from tests.real_clients.scripted_model import FOLLOW_UP, QUESTION
from tests.real_clients.vault_server import CODE

VAULT = [sys.executable, vault_server.__file__]
ASK, ASK_AGAIN = shlex.quote(QUESTION), shlex.quote(FOLLOW_UP)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


async def check_turns(rig, engine, first, second, deferred):
    assert f"The code: {CODE}" in first
    assert f"Again: {CODE}" in second
    turns = [each.body for each in engine.requests if each.body.get("tools")]
    assert len(turns) == (4 if deferred else 3)
    for before, after in pairwise(turns):
        assert render(after).startswith(render(before))
        assert after["messages"][: len(before["messages"])] == before["messages"]
    listed = [tool["function"]["name"] for tool in turns[-1]["tools"]]
    assert (DISPATCHER in listed) == deferred
    assert {record.status for record in await rig.usage(len(engine.requests))} == {200}


@pytest.mark.parametrize("alias", ["chat", "default", "claude-any"])
async def test_claude_code(rig, engine, connection, home, run, alias):
    """Claude Code has its own meanings for `default`, and for names like Anthropic's."""
    await rig.publish(rules=(Rule(id=1, model_alias=alias, destination="pool"),))
    connection = connection._replace(model=alias)
    servers = {"mcpServers": {"vault": {"command": VAULT[0], "args": VAULT[1:]}}}
    write(home / "mcp.json", json.dumps(servers))
    claude = f"{recipes.claude_code(connection)} --mcp-config ~/mcp.json --allowed-tools mcp__vault"
    quiet = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    first = await run(f"{claude} --output-format json -p {ASK}", **quiet)
    second = await run(f"{claude} --continue -p {ASK_AGAIN}", **quiet)
    await check_turns(rig, engine, first, second, deferred=True)
    (usage,) = json.loads(first)["modelUsage"].values()
    assert usage["contextWindow"] == WINDOW
    assert usage["cacheReadInputTokens"] > 0


@pytest.mark.parametrize("tools", ["listed", "deferred", "deferred, and sent as items"])
async def test_codex(rig, engine, connection, home, run, tools):
    """Codex defers tools only for a model whose entry in its catalog says so."""
    settings = recipes.codex(connection)
    if tools != "listed":
        model = json.loads(await run("codex debug models --bundled"))["models"][0]
        model |= {"slug": "chat", "supports_search_tool": True, "tool_mode": None}
        model["use_responses_lite"] = tools.endswith("items")
        write(home / "models.json", json.dumps({"models": [model]}))
        settings = f"model_catalog_json = {json.dumps(str(home / 'models.json'))}\n{settings}"
    more = f"""
        [mcp_servers.vault]
        command = {json.dumps(VAULT[0])}
        args = {json.dumps(VAULT[1:])}
        required = true
        [analytics]
        enabled = false
        [features]
        apps = false
        plugins = false
    """
    write(home / ".codex/config.toml", settings + more)
    codex = "codex exec --strict-config --skip-git-repo-check"
    first = await run(f"{codex} {ASK}", ACE_KEY="key")
    second = await run(f"{codex} resume --last {ASK_AGAIN}", ACE_KEY="key")
    await check_turns(rig, engine, first, second, deferred=tools != "listed")


async def test_opencode(rig, engine, connection, home, run):
    settings = json.loads(recipes.opencode(connection))
    settings["mcp"] = {"vault": {"type": "local", "command": VAULT}}
    write(home / ".config/opencode/opencode.json", json.dumps(settings))
    quiet = {f"OPENCODE_DISABLE_{name}": "1" for name in ("AUTOUPDATE", "MODELS_FETCH")}
    quiet["npm_config_offline"] = "true"
    first = await run(f"opencode run --pure {ASK}", **quiet)
    second = await run(f"opencode run --pure --continue {ASK_AGAIN}", **quiet)
    await check_turns(rig, engine, first, second, deferred=False)  # it defers no tools


@pytest.mark.parametrize("api", ["chat", "responses"])
async def test_vercel_sdk(rig, engine, connection, home, run, api):
    """Through Responses, it sends references in place of the model's earlier items."""
    (home / "node_modules").symlink_to(NODE_MODULES)
    loop = Path(__file__).with_name("vercel_loop.mjs").read_text()
    write(home / "project/main.mjs", f"{recipes.vercel_sdk(connection)}\n{loop}")
    output = await run(f"node main.mjs {api} {connection.base_url} {ASK} {ASK_AGAIN}")
    assert output.startswith("A title")
    assert ("item_reference" in output) == (api == "responses")
    await check_turns(rig, engine, output, output, deferred=False)
