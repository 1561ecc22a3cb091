"""The code or settings that connect each client to a gateway."""

import json
import shlex
from collections.abc import Callable
from functools import partial
from textwrap import dedent
from typing import NamedTuple

from bus.catalog import Task
from gateway.dialects.dialect import ROUTES

MAX_REPLY_TOKENS = 32_000

_MESSAGES = [{"role": "user", "content": "Hello"}]
_TEXTS = ["The ferry leaves at nine.", "The museum is closed on Mondays."]
_BODIES: dict[Task, dict[str, object]] = {
    "generate": {"messages": _MESSAGES},
    "embed": {"input": _TEXTS},
    "rerank": {"query": "When does the boat go?", "documents": _TEXTS},
}
_CLAUDE_MODELS = ("OPUS", "SONNET", "HAIKU", "FABLE")


class Connection(NamedTuple):
    root: str  # the gateway's URL, without /v1
    secret: str
    model: str
    window: int

    @property
    def base_url(self) -> str:
        return f"{self.root}/v1"

    @property
    def reply_tokens(self) -> int:
        """Agents keep this much of the window free for a reply."""
        return min(MAX_REPLY_TOKENS, self.window // 4)


def curl(to: Connection, task: Task = "generate") -> str:
    body = json.dumps({"model": to.model, **_BODIES[task]})
    return dedent(f"""\
        curl {shlex.quote(f"{to.base_url}/{ROUTES[task][0]}")} \\
          -H "Authorization: Bearer {to.secret}" \\
          -H "Content-Type: application/json" \\
          -d {shlex.quote(body)}""")


def openai_client(to: Connection) -> str:
    return dedent(f"""\
        from openai import OpenAI

        client = OpenAI(
            base_url={_quoted(to.base_url)},
            api_key={_quoted(to.secret)},
        )
        reply = client.chat.completions.create(
            model={_quoted(to.model)},
            messages={json.dumps(_MESSAGES)},
        )
        print(reply.choices[0].message.content)""")


def openai_embeddings(to: Connection) -> str:
    return dedent(f"""\
        from openai import OpenAI

        client = OpenAI(
            base_url={_quoted(to.base_url)},
            api_key={_quoted(to.secret)},
        )
        reply = client.embeddings.create(
            model={_quoted(to.model)},
            input={json.dumps(_TEXTS)},
        )
        print(reply.data[0].embedding)""")


def anthropic_client(to: Connection) -> str:
    return dedent(f"""\
        from anthropic import Anthropic

        client = Anthropic(
            base_url={_quoted(to.root)},
            api_key={_quoted(to.secret)},
        )
        reply = client.messages.create(
            model={_quoted(to.model)},
            max_tokens=256,
            messages={json.dumps(_MESSAGES)},
        )
        print(reply.content[0].text)""")


def vercel_sdk(to: Connection) -> str:
    return dedent(f"""\
        import {{ createOpenAICompatible }} from "@ai-sdk/openai-compatible";
        import {{ generateText }} from "ai";

        const ace = createOpenAICompatible({{
          name: "ace",
          baseURL: {_quoted(to.base_url)},
          apiKey: {_quoted(to.secret)},
          includeUsage: true,
          supportsStructuredOutputs: true,
        }});
        const model = ace({_quoted(to.model)});
        const {{ text }} = await generateText({{ model, prompt: "Hello" }});
        console.log(text);""")


def claude_code(to: Connection) -> str:
    """Subagents and background tasks ask for models of their own, so each is set."""
    variables = {
        "ANTHROPIC_BASE_URL": to.root,
        "ANTHROPIC_AUTH_TOKEN": to.secret,
        "ANTHROPIC_MODEL": to.model,
        **{f"ANTHROPIC_DEFAULT_{name}_MODEL": to.model for name in _CLAUDE_MODELS},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": to.window,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": to.reply_tokens,
        "ENABLE_TOOL_SEARCH": "true",
    }
    return _command(variables, "claude --disallowed-tools=WebSearch")


def codex(to: Connection) -> str:
    return dedent(f"""\
        # Start it with: ACE_KEY={to.secret} codex
        model = {_quoted(to.model)}
        model_provider = "ace"
        model_context_window = {to.window}
        web_search = "disabled"

        [model_providers.ace]
        name = "ACE Fleet"
        base_url = {_quoted(to.base_url)}
        env_key = "ACE_KEY"
        wire_api = "responses"
        """).rstrip()


def opencode(to: Connection) -> str:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "ACE Fleet",
        "options": {"baseURL": to.base_url, "apiKey": to.secret},
        "models": {to.model: {"limit": {"context": to.window, "output": to.reply_tokens}}},
    }
    settings = {"model": f"ace/{to.model}", "provider": {"ace": provider}}
    return json.dumps(settings, indent=2, ensure_ascii=False)


def cline(to: Connection) -> str:
    return dedent(f"""\
        API Provider:        OpenAI Compatible
        Base URL:            {to.base_url}
        API Key:             {to.secret}
        Model ID:            {to.model}
        Context Window Size: {to.window}
        Max Output Tokens:   {to.reply_tokens}""")


def open_webui(to: Connection) -> str:
    variables: dict[str, object] = {
        "OPENAI_API_BASE_URL": to.base_url,
        "OPENAI_API_KEY": to.secret,
        "DEFAULT_MODELS": to.model,
        "ENABLE_OLLAMA_API": "false",
        "ENABLE_FORWARD_USER_INFO_HEADERS": "true",
    }
    return _command(variables, "open-webui serve")


RECIPES = {
    "curl": curl,
    "OpenAI client, in Python": openai_client,
    "Anthropic client, in Python": anthropic_client,
    "Vercel AI SDK, after npm install ai @ai-sdk/openai-compatible": vercel_sdk,
    "Claude Code": claude_code,
    "Codex, in ~/.codex/config.toml": codex,
    "opencode, in ~/.config/opencode/opencode.json": opencode,
    "Cline, in its settings": cline,
    "Open WebUI, at its first start": open_webui,
}
ENCODER_RECIPES: dict[Task, dict[str, Callable[[Connection], str]]] = {
    "embed": {
        "Embeddings, with curl": partial(curl, task="embed"),
        "Embeddings, with the OpenAI client": openai_embeddings,
    },
    "rerank": {"Rerank, with curl": partial(curl, task="rerank")},
}


def _quoted(text: str) -> str:
    """A string literal that Python, JavaScript and TOML all read."""
    return json.dumps(text, ensure_ascii=False)


def _command(variables: dict[str, object], command: str) -> str:
    lines = [f"{name}={shlex.quote(str(value))}" for name, value in variables.items()]
    return " \\\n".join([*lines, command])
