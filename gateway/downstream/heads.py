"""The heads of HTTP/1.1 requests and replies, for a gateway's connections and control's."""

from http import HTTPStatus

from gateway.asgi import Headers

MAX_HEAD_BYTES = 64 << 10
STATUS_LINES = {each.value: f"HTTP/1.1 {each} {each.phrase}\r\n".encode() for each in HTTPStatus}


def header_lines(headers: Headers) -> bytes:
    return b"".join([b"%b: %b\r\n" % header for header in headers])


def refusal(status: int) -> bytes:
    """The whole reply to a request that cannot be read. Close the connection after it."""
    return STATUS_LINES[status] + b"connection: close\r\n\r\n"


def head_without_upgrade(
    method: bytes, target: bytes, headers: list[tuple[bytes, bytes]]
) -> bytes | None:
    """The request's head, less its offer of another protocol. None if it makes no such offer."""
    kept = [header for header in headers if header[0] != b"upgrade"]
    if len(kept) == len(headers):
        return None
    return b"%b %b HTTP/1.1\r\n%b\r\n" % (method, target, header_lines(kept))
