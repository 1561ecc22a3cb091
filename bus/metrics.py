"""What every role's `GET /metrics` shares: who may read it, and Prometheus's text format."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client import Metric, ProcessCollector, generate_latest

from bus.secret import credential_digest

_TEXT = b"text/plain; version=0.0.4; charset=utf-8"
_REFUSAL = b"/metrics needs `Authorization: Bearer` with an admin or read-only API token.\n"

_process = ProcessCollector(registry=None)  # memory, CPU time and open files, on Linux


class Scrape(NamedTuple):
    """An HTTP reply, whatever the server."""

    status: int
    content_type: bytes
    body: bytes
    headers: tuple[tuple[bytes, bytes], ...] = ()


REFUSED = Scrape(401, _TEXT, _REFUSAL, ((b"www-authenticate", b"Bearer"),))


def may_scrape(authorization: str, token_digests: Collection[str]) -> bool:
    """`token_digests` is the catalog's, so a process that has had no catalog admits nobody."""
    scheme, _, token = authorization.strip().partition(" ")
    return scheme.lower() == "bearer" and credential_digest(token.strip()) in token_digests


def exposition(families: Iterable[Metric]) -> Scrape:
    """Renders the metrics, with this process's own, in Prometheus's text format."""
    return Scrape(200, _TEXT, generate_latest(_Collected([*families, *_process.collect()])))


@dataclass(frozen=True)
class _Collected:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families
