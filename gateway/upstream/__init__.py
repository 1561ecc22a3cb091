"""Calls to engines, over HTTP or gRPC."""

from collections.abc import Iterable

from gateway.upstream.call import Call, Transport, Unreachable, UpstreamError, UpstreamTimeout
from gateway.upstream.http import HttpTransport

__all__ = ["Call", "Transport", "Unreachable", "UpstreamError", "UpstreamTimeout", "transport_for"]


def transport_for(
    url: str,
    configured_url: str,
    credential: str,
    headers: Iterable[tuple[str, str]] = (),
    query: str = "",
) -> Transport:
    """`configured_url` has the host's name, where `url` has one of its addresses."""
    if url.startswith("grpc://"):
        from gateway.upstream.grpc import GrpcTransport  # its threads and 20 MB only when needed

        return GrpcTransport(url, credential)
    return HttpTransport(url, configured_url, credential, headers, query)
