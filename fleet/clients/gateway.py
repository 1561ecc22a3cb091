"""Where control reaches a gateway for calls of its own: the playground's, and pins' warm-ups."""

from django.conf import settings
from django.http import HttpRequest

GATEWAY_URL_HINT = (
    "Set ACE_GATEWAY_URL, or ACE_GATEWAY_INTERNAL_URL, to an address that control can reach."
)


def configured_gateway_url() -> str:
    """The gateway's base URL. Empty under `up`, where the gateway shares control's port."""
    configured: str = settings.GATEWAY_INTERNAL_URL or settings.GATEWAY_URL
    return configured.rstrip("/").removesuffix("/v1")


def gateway_url(request: HttpRequest) -> str:
    """The configured gateway, or else this server's socket. The Host header is not trusted."""
    if configured := configured_gateway_url():
        return configured
    host, port = request.META["SERVER_NAME"], request.META["SERVER_PORT"]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
