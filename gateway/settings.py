"""What an operator sets in a gateway's environment."""

import math
import os
from typing import NamedTuple, Self
from urllib.parse import urlsplit


class SettingError(ValueError):
    """A variable holds a value that cannot be used."""


class Settings(NamedTuple):
    stored_bytes: int = 256 << 20  # of stored responses, in the whole fleet; 0 stores none
    stored_seconds: int = 24 * 3600  # since a stored response was last used
    origins: tuple[str, ...] = ("*",)  # of the web pages that may call /v1

    @classmethod
    def from_environment(cls) -> Self:
        default = cls()
        size = _amount("ACE_STORED_RESPONSES_MB", 1 << 20, default.stored_bytes)
        seconds = _amount("ACE_STORED_RESPONSES_HOURS", 3600, default.stored_seconds)
        names = os.environ.get("ACE_CORS_ORIGINS", "").lower().replace(",", " ").split()
        origins = tuple(_origin(name) for name in names if name != "none")
        return cls(size if seconds else 0, seconds, origins if names else default.origins)


def _amount(variable: str, unit: int, default: int) -> int:
    text = os.environ.get(variable, "").strip()
    if not text:
        return default
    if not (text.isascii() and text.replace(".", "", 1).isdigit() and float(text) <= 1e6):
        raise SettingError(
            f"{variable} is {text!r}. Set it to a number up to 1000000, or to 0 to store nothing."
        )
    return math.ceil(float(text) * unit)


def _origin(text: str) -> str:
    """As a browser sends it: without a path, or the scheme's own port."""
    if text == "*":
        return text
    if "://" not in text or "*" in text:
        raise SettingError(
            f"ACE_CORS_ORIGINS has {text!r}. List whole origins, such as https://chat.example.com, "
            "or set it to * or none."
        )
    url = urlsplit(text)
    own_port = {"http": ":80", "https": ":443"}.get(url.scheme, "")
    return f"{url.scheme}://{url.netloc.removesuffix(own_port)}"
