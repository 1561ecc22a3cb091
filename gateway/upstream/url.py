"""One spelling for each endpoint, however it was typed, and where its API lies."""

import ipaddress
import re
from urllib.parse import SplitResult, unquote, urlsplit

from gateway.dialects.clouds import cloud_at
from gateway.upstream.redaction import is_secret
from gateway.upstream.ssrf import check_host

MAX_LENGTH = 500
DEFAULT_PORTS = {"http": 80, "https": 443, "grpc": None}
HIDDEN = "***"  # stands for a secret in a query string

_EXAMPLE = "Write it as http://host:8000."
_HOST_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*\.?")
_CHAT = "/chat/completions"
_ROUTE = re.compile(r"(/chat)?/completions$|/embeddings$|/models$", re.IGNORECASE)
_V1 = re.compile(r"/v1$", re.IGNORECASE)
# Paths that the API's routes follow at once. Any other path is first taken to stand before /v1.
_CLOUD_PATH = re.compile(r"(/v\d+(alpha|beta)\d*/openai|/openai/deployments/[^/]+)$")
_VERSION_PATH = re.compile(r"/v\d+((alpha|beta)\d*)?(/openai)?$")


def normalize(text: str) -> str:
    """Returns `scheme://host[:port][/path][?query]`. Raises ValueError with the cause."""
    parts = _split(text.strip().lstrip("\ufeff").strip())
    if parts.scheme not in DEFAULT_PORTS:
        raise ValueError(f"An endpoint speaks http, https or grpc, not {parts.scheme}. {_EXAMPLE}")
    if "@" in parts.netloc:
        raise ValueError("An endpoint holds no user or password. Give the key as api_key.")
    if parts.fragment:
        raise ValueError(f"An endpoint has no # part. {_EXAMPLE}")
    if parts.query and parts.scheme == "grpc":
        raise ValueError("A gRPC endpoint has no ? part. Write it as grpc://host:50051.")
    query = f"?{parts.query}" if parts.query else ""
    origin = f"{parts.scheme}://{_host(parts)}{_port(parts)}"
    path = _path(parts.path)
    if not path and (cloud := cloud_at(origin)):  # Azure's portal shows only the host
        path = _path(urlsplit(cloud.base_url).path)
    return origin + path + query


def root_path(url: str) -> str:
    """The path under which an engine has its own pages, such as /health."""
    path = urlsplit(url).path
    return path.removesuffix(_CHAT if path.endswith(_CHAT) else "/v1")


def api_paths(url: str) -> tuple[str, ...]:
    """What may stand between the root path and a route such as /models, the likeliest first."""
    path = urlsplit(url).path
    if not path or path.endswith("/v1"):
        return ("/v1",)
    if path.endswith(_CHAT) or _CLOUD_PATH.search(path):
        return ("",)
    return ("", "/v1") if _VERSION_PATH.search(path) else ("/v1", "")


def has_base_path(url: str) -> bool:
    """Whether its path is of the kind that providers have, and engines do not."""
    return urlsplit(url).path.endswith("/v1") or api_paths(url)[0] == ""


def without_secrets(url: str) -> str:
    """The URL as it is shown, stored and logged."""
    place, mark, query = url.partition("?")
    pairs = [pair.partition("=") for pair in query.split("&")]
    shown = (
        name + sign + (HIDDEN if _hides(name, value) else value) for name, sign, value in pairs
    )
    return place + mark + "&".join(shown)


def secrets_in(query: str) -> list[str]:
    """Each secret value, as it is sent and as a server reads it."""
    pairs = (pair.partition("=") for pair in query.split("&"))
    values = [value for name, _, value in pairs if _hides(name, value)]
    return list(dict.fromkeys([*values, *map(unquote, values)]))


def _hides(name: str, value: str) -> bool:
    return bool(value) and is_secret(unquote(name), value)


def _path(typed: str) -> str:
    """Without /v1, which is implied, unless the path is a provider's base path."""
    typed = typed.rstrip("/")
    base = _ROUTE.sub("", typed).rstrip("/")
    if _V1.search(base):
        prefix = _V1.sub("", base).rstrip("/")
        is_base = prefix.endswith(("/openai", "/api")) or api_paths(prefix)[0] == ""
        return f"{prefix}/v1" if is_base else prefix
    if _CLOUD_PATH.search(base):
        return base
    return base + _CHAT if typed.lower().endswith(_CHAT) else typed


def _split(text: str) -> SplitResult:
    if not text:
        raise ValueError(f"The endpoint is empty. {_EXAMPLE}")
    if len(text) > MAX_LENGTH:
        raise ValueError(f"An endpoint has at most {MAX_LENGTH} characters, not {len(text)}.")
    if not (text.isascii() and text.isprintable()) or " " in text:
        raise ValueError(f"An endpoint is one URL, in ASCII and without spaces. {_EXAMPLE}")
    try:
        if "://" not in text.partition("?")[0]:
            is_clouds_host = cloud_at(f"//{text.partition('/')[0]}")  # no key goes there in clear
            text = f"https://{text}" if is_clouds_host else f"http://{text}"
        return urlsplit(text)
    except ValueError as error:
        raise ValueError(f"The endpoint is not a URL ({error}). {_EXAMPLE}") from None


def _host(parts: SplitResult) -> str:
    host = parts.hostname or ""
    check_host(host)
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        if not _HOST_NAME.fullmatch(host) or host in DEFAULT_PORTS:
            raise ValueError(f"The endpoint has no valid host name. {_EXAMPLE}") from None
        return host
    return f"[{address}]" if address.version == 6 else host


def _port(parts: SplitResult) -> str:
    try:
        port = parts.port
    except ValueError:
        port = 0
    if port == 0:
        raise ValueError(f"An endpoint's port is a number from 1 to 65535. {_EXAMPLE}")
    if port is None and parts.scheme == "grpc":
        raise ValueError("A gRPC endpoint needs a port. Write it as grpc://host:50051.")
    return "" if port in (None, DEFAULT_PORTS[parts.scheme]) else f":{port}"
