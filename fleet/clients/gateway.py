"""Where control reaches a gateway for calls of its own: the playground's, and pins' warm-ups."""

from django.conf import settings

WAY_OUT = "Set ACE_GATEWAY_URL, or ACE_GATEWAY_INTERNAL_URL, to an address that control can reach."


def configured_gateway_url() -> str:
    """Empty under `up`, whose gateway shares control's own port."""
    configured: str = settings.GATEWAY_INTERNAL_URL or settings.GATEWAY_URL
    return configured.rstrip("/").removesuffix("/v1")
