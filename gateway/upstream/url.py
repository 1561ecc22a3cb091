"""One spelling for each endpoint, however it was typed."""

import ipaddress
import re
from urllib.parse import SplitResult, urlsplit

from gateway.upstream.ssrf import check_host

MAX_LENGTH = 500
DEFAULT_PORTS = {"http": 80, "https": 443, "grpc": None}

_EXAMPLE = "Write it as http://host:8000."
_HOST_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*\.?")
_API_SUFFIX = re.compile(r"/v1(/chat/completions|/completions|/models)?$", re.IGNORECASE)


def normalize(text: str) -> str:
    """Returns `scheme://host[:port][/prefix]`, without /v1. Raises ValueError with the cause."""
    parts = _split(text.strip().lstrip("\ufeff").strip())
    if parts.scheme not in DEFAULT_PORTS:
        raise ValueError(f"An endpoint speaks http, https or grpc, not {parts.scheme}. {_EXAMPLE}")
    if "@" in parts.netloc:
        raise ValueError("An endpoint holds no user or password. Give the key as api_key.")
    if parts.query or parts.fragment:
        raise ValueError(f"An endpoint has no ? or # part. {_EXAMPLE}")
    prefix = _API_SUFFIX.sub("", parts.path.rstrip("/")).rstrip("/")
    return f"{parts.scheme}://{_host(parts)}{_port(parts)}{prefix}"


def _split(text: str) -> SplitResult:
    if not text:
        raise ValueError(f"The endpoint is empty. {_EXAMPLE}")
    if len(text) > MAX_LENGTH:
        raise ValueError(f"An endpoint has at most {MAX_LENGTH} characters, not {len(text)}.")
    if not (text.isascii() and text.isprintable()) or " " in text:
        raise ValueError(f"An endpoint is one URL, in ASCII and without spaces. {_EXAMPLE}")
    try:
        return urlsplit(text if "://" in text else f"http://{text}")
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
