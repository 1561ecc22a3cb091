"""Keeps stored responses in Redis, encrypted and within limits of size and time."""

from gateway.store.store import Store, TenantStore

__all__ = ["Store", "TenantStore"]
