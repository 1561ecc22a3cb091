"""Ready-to-run client code for a dev key."""

import json
import shlex
from textwrap import dedent

from django.conf import settings
from django.http import HttpRequest

from fleet.models import ModelAlias


def client_snippets(request: HttpRequest, secret: str, models: list[str]) -> dict[str, str]:
    """A code snippet for each client. It names a model that the key may use."""
    gateway = settings.GATEWAY_URL or request.build_absolute_uri("/")
    base_url = gateway.rstrip("/").removesuffix("/v1") + "/v1"
    routed = ModelAlias.objects.exclude(rules=None).order_by("id").values_list("name", flat=True)
    model = next((name for name in (*models, *routed) if "*" not in name), "default")
    messages = [{"role": "user", "content": "Hello"}]
    body = json.dumps({"model": model, "messages": messages})
    curl = f"""\
        curl {shlex.quote(base_url + "/chat/completions")} \\
          -H "Authorization: Bearer {secret}" \\
          -H "Content-Type: application/json" \\
          -d {shlex.quote(body)}"""
    openai = f"""\
        from openai import OpenAI

        client = OpenAI(
            base_url={json.dumps(base_url)},
            api_key="{secret}",
        )
        reply = client.chat.completions.create(
            model={json.dumps(model, ensure_ascii=False)},
            messages={json.dumps(messages)},
        )
        print(reply.choices[0].message.content)"""
    anthropic = f"""\
        from anthropic import Anthropic

        client = Anthropic(
            base_url={json.dumps(base_url.removesuffix("/v1"))},
            api_key="{secret}",
        )
        reply = client.messages.create(
            model={json.dumps(model, ensure_ascii=False)},
            max_tokens=256,
            messages={json.dumps(messages)},
        )
        print(reply.content[0].text)"""
    return {
        "curl": dedent(curl),
        "OpenAI client": dedent(openai),
        "Anthropic client": dedent(anthropic),
    }
