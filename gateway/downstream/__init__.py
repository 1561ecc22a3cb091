"""The clients' side of a gateway that runs as its own server."""

from gateway.downstream.connection import ClientConnection

__all__ = ["ClientConnection"]
