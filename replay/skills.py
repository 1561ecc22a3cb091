"""Creates a temporary dev key for each setting of the skills, through the REST API."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

import aiohttp

from replay.client import TargetError

SETTINGS = {
    "off": {"prefix_kv_cache": False, "radix_cache_attention": False},
    "static": {"prefix_kv_cache": True, "radix_cache_attention": False},
    "radix": {"prefix_kv_cache": True, "radix_cache_attention": True},
}
MEANINGS = {
    "off": "reuses nothing",
    "static": "reuses tools and system prompts",
    "radix": "reuses any shared prefix",
}
KEY_LIFETIME = timedelta(days=1)  # in case the replay is killed before it revokes the keys
PROPAGATION_SECONDS = 1  # until every gateway knows a new key


@asynccontextmanager
async def temporary_keys(control: str, token: str, tenant: str) -> AsyncIterator[dict[str, str]]:
    """Yields each setting's key, and revokes them all afterwards."""
    headers = {"Authorization": f"Bearer {token.strip()}"}
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(
            aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(30))
        )
        url, keys = f"{control}/api/v1/dev_keys", {}
        expires_at = (datetime.now(UTC) + KEY_LIFETIME).isoformat()
        for name, skills in SETTINGS.items():
            key = {"name": f"bench {name}", "tenant": tenant, "expires_at": expires_at}
            made = await _call(session, "POST", url, key | {"skills": skills})
            stack.push_async_callback(_call, session, "DELETE", f"{url}/{made['id']}")
            keys[name] = made["key"]
        await asyncio.sleep(PROPAGATION_SECONDS)
        yield keys


async def _call(session: aiohttp.ClientSession, method: str, url: str, body: Any = None) -> Any:
    try:
        async with session.request(method, url, json=body, allow_redirects=False) as reply:
            if reply.status < 300:
                return await reply.json() if body else None
            problem = f"it answered {reply.status} {reply.reason}"
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        problem = str(error) or "it did not answer"
    raise TargetError(
        f"--compare-skills makes its own keys with {method} {url}, but {problem}. "
        "Check --admin-token, and give --control-url if the console is not at --url."
    )
