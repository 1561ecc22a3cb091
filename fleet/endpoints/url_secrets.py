"""Stores a destination's URLs, with the secrets in their query strings encrypted apart."""

from collections.abc import Iterable
from urllib.parse import urlsplit

from fleet.clients.bus import fleet_secret
from fleet.models import Destination
from gateway.upstream.url import HIDDEN, secrets_in, without_secrets


def set_endpoints(destination: Destination, urls: Iterable[str]) -> None:
    """A URL that is given as it is shown keeps its stored secrets. It does not save."""
    stored = fleet_secret().decrypt_mapping(destination.encrypted_queries)
    shown = {without_secrets(url): urlsplit(url).query for url in urls}
    queries = {}
    for url, query in shown.items():
        secrets = secrets_in(query)
        if secrets and HIDDEN not in secrets:
            queries[url] = query
        elif url in stored:
            queries[url] = stored[url]
    destination.endpoints = list(shown)
    if queries != stored:
        destination.encrypted_queries = fleet_secret().encrypt_mapping(queries)


def missing_secrets(destination: Destination) -> list[str]:
    """A warning for each URL that came from an export, or was edited, without its secret."""
    stored = fleet_secret().decrypt_mapping(destination.encrypted_queries)
    return [
        f"{url} lacks its secret. Give the URL again, with the value in place of {HIDDEN}."
        for url in destination.endpoints
        if url not in stored and secrets_in(urlsplit(url).query)
    ]
