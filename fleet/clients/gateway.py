"""Where control reaches a gateway for calls of its own: the playground's, and pins' warm-ups."""

from django.conf import settings
from django.http import HttpRequest

GATEWAY_URL_HINT = (
    "Set ACE_GATEWAY_URL, or ACE_GATEWAY_INTERNAL_URL, to an address that control can reach."
)


def configured_gateway_url() -> str:
    """Empty under `up`, whose gateway shares control's own port."""
    configured: str = settings.GATEWAY_INTERNAL_URL or settings.GATEWAY_URL
    return configured.rstrip("/").removesuffix("/v1")


def gateway_url(request: HttpRequest) -> str:
    """Under `up`, the socket that this request came in on: never the Host, which clients choose."""
    if configured := configured_gateway_url():
        return configured
    host, port = request.META["SERVER_NAME"], request.META["SERVER_PORT"]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
