"""A destination's extra headers: which ones may be sent."""

import re
from collections.abc import Mapping

MAX_HEADERS = 32
MAX_VALUE_LENGTH = 8192

_NAME = re.compile(r"[a-z0-9!#$%&'*+.^_`|~-]{1,128}")
_HOP_BY_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
_HOP_BY_HOP |= {"proxy-authenticate", "proxy-authorization", "proxy-connection"}
_OUR_OWN = {"host", "content-length", "content-type", "content-encoding", "accept-encoding"}
_OUR_OWN |= {"expect", "x-request-id", "traceparent", "tracestate"}


def checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """With names in lower case. Raises ValueError, whose message never holds a value."""
    if len(headers) > MAX_HEADERS:
        raise ValueError(f"A destination has at most {MAX_HEADERS} headers.")
    checked: dict[str, str] = {}
    for typed_name, typed_value in headers.items():
        name, value = typed_name.strip().lower(), typed_value.strip()
        if not (typed_name.isascii() and _NAME.fullmatch(name)):
            raise ValueError("A header's name is one word, such as X-Title, with no colon.")
        if name in _HOP_BY_HOP or name in _OUR_OWN:
            raise ValueError(f"The gateway decides the header {name}. Remove it.")
        if name in checked:
            raise ValueError(f"The header {name} is given twice. Keep one.")
        if not (0 < len(value) <= MAX_VALUE_LENGTH and value.isascii() and value.isprintable()):
            raise ValueError(
                f"The value of {name} must be one line of 1 to {MAX_VALUE_LENGTH:,} "
                "ASCII characters."
            )
        checked[name] = value
    return checked
