"""Asks an endpoint for one token, to learn whether it still serves."""

from gateway.dialects.dialect import CHAT, COMPLETIONS, EMBEDDINGS, RERANK, ROUTES
from gateway.endpoints.endpoint import Endpoint, Target
from gateway.upstream import UpstreamError, UpstreamTimeout
from gateway.upstream.errors import REFUSED_KEY, is_engines_fault, refusal
from gateway.upstream.sse import EventReader

CANARY_SECONDS = 5.0
MAX_REPLY_BYTES = 1 << 20

_ONE_TOKEN = {"max_tokens": 1, "stream": True}
BODIES: dict[str, dict[str, object]] = {
    CHAT: {"messages": [{"role": "user", "content": "ping"}], **_ONE_TOKEN},
    COMPLETIONS: {"prompt": "ping", **_ONE_TOKEN},
    EMBEDDINGS: {"input": "ping"},
    RERANK: {"query": "ping", "documents": ["ping"]},
}


async def send_canary(endpoint: Endpoint) -> None:
    """Names only a model that was routed here, since an engine may load the one that is named."""
    health, sent, served = endpoint.health, endpoint.last_sent, endpoint.last_served
    target = served if served and served.model == sent.model else sent
    try:
        status, body = await _ask(endpoint, target)
    except UpstreamTimeout:
        return health.canary_unanswered()
    except UpstreamError as cause:
        return health.canary_failed(f"a test request failed: {cause}")
    if status == 200:
        return health.canary_answered()
    error = refusal(status, body, dialect=endpoint.dialect)
    if error.code == REFUSED_KEY:
        return health.canary_failed("it refuses the destination's api_key", unauthorized=True)
    if error.status in (429, 503) and endpoint.running:
        return health.canary_unanswered()
    if not is_engines_fault(error) or await _serves_another(endpoint, target):
        return health.canary_answered()
    return health.canary_failed(f"it answered {status} to a test request")


async def _serves_another(endpoint: Endpoint, failed: Target) -> bool:
    """The failure may be a client's, who sent chat to an encoder or named a broken model."""
    served, routes = endpoint.last_served, ROUTES[endpoint.address.task]
    for target in [served] if served else [Target(failed.model, route) for route in routes]:
        try:
            if target != failed and (await _ask(endpoint, target))[0] == 200:
                return True
        except UpstreamError:
            break
    return False


async def _ask(endpoint: Endpoint, target: Target) -> tuple[int, bytes]:
    """The status and the body. An error event in a stream gives its own."""
    request = {"model": target.model, **BODIES[target.route]}
    path = f"{endpoint.api_paths[0]}/{target.route}"
    status, body = await endpoint.transport.fetch(
        path, request, seconds=CANARY_SECONDS, limit=MAX_REPLY_BYTES
    )
    if status != 200 or body.lstrip().startswith((b"{", b"[")):
        return status, body
    stream = EventReader(shows_usage=False)
    stream.feed(body)
    stream.flush()
    if not stream.complete:
        raise UpstreamError("it ended the stream before the reply's end")
    return stream.error or (status, body)
