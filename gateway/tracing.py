"""A client's own names for a request: its id, and the W3C trace context that engines get."""

import re

Trace = tuple[tuple[str, str], ...]  # headers

_PARENT = re.compile(rb"(?!ff)[\da-f]{2}-(?!0{32})[\da-f]{32}-(?!0{16})[\da-f]{16}-[\da-f]{2}")
_STATE = re.compile(rb"[ -~]{1,512}")
_CLIENT_ID = re.compile(rb"[ -~]{1,256}")


def client_request_id(headers: dict[bytes, bytes]) -> str | None:
    """OpenAI's header comes first, since a proxy may set the other. A malformed one is dropped."""
    given = (headers.get(b"x-client-request-id") or headers.get(b"x-request-id", b"")).strip()
    return given.decode() if given and _CLIENT_ID.fullmatch(given) else None


def trace_of(headers: dict[bytes, bytes]) -> Trace:
    """A malformed header is dropped, as the standard says."""
    parent = headers.get(b"traceparent")
    if parent is None or not _PARENT.fullmatch(parent := parent.strip()):
        return ()
    trace: Trace = (("traceparent", parent.decode()),)
    if _STATE.fullmatch(state := headers.get(b"tracestate", b"").strip()):
        trace += (("tracestate", state.decode()),)
    return trace


def trace_id(trace: Trace) -> str:
    return trace[0][1].split("-")[1]
