"""One call to an engine, whichever transport carries it."""

import asyncio
from abc import ABC, abstractmethod

import msgspec

from gateway.tracing import Trace
from gateway.upstream.ssrf import ForbiddenHost, permitted_addresses

MAX_REPLY_BYTES = 256 << 20
CONNECT_SECONDS = 5.0


class UpstreamError(Exception):
    """The call broke off. The engine may have seen the request."""


class UpstreamTimeout(UpstreamError):
    """No answer came in time. The engine may still be working on the request."""


class Unreachable(UpstreamError):
    """No connection was made, so the engine has not seen the request."""

    def __init__(self, cause: str, *, refused: bool = False) -> None:
        super().__init__(cause)
        self.refused = refused  # nothing listens there, so whatever was cached is gone


async def look_up(host: str) -> list[str]:
    """The only addresses that a transport may connect to. Raises Unreachable."""
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            return await permitted_addresses(host)
    except ForbiddenHost as error:
        raise Unreachable(str(error).rstrip(".")) from None
    except OSError as error:
        raise Unreachable(f"{host} cannot be looked up: {error.strerror or 'no answer'}") from None


class Call(ABC):
    """The status and headers are known once `read` has returned for the first time."""

    status = 0
    content_type = b""
    retry_after = b""

    @abstractmethod
    async def start(self) -> None:
        """Sends the request."""

    @abstractmethod
    async def read(self) -> bytes:
        """The reply's next bytes; none at its end. Raises UpstreamError."""

    @abstractmethod
    def abort(self, cause: str) -> None:
        """Cancels the call at the engine, if it is not over. A waiting `read` raises."""

    def release(self) -> None:
        """Says that the engine has nothing more of interest to send."""
        self.abort("the call was over")

    async def read_rest(self, first: bytes = b"", limit: int = MAX_REPLY_BYTES) -> bytes:
        chunks, size = [first], len(first)
        while chunk := await self.read():
            chunks.append(chunk)
            if (size := size + len(chunk)) > limit:
                raise UpstreamError(f"its reply is longer than {limit >> 20} MB")
        return b"".join(chunks)


class Transport(ABC):
    @abstractmethod
    def call(
        self, path: str, body: bytes | None = None, request_id: str = "", trace: Trace = ()
    ) -> Call:
        """A POST of `body`, or without one a GET. Call `start` on it next."""

    async def fetch(
        self, path: str, request: object, *, seconds: float, limit: int
    ) -> tuple[int, bytes]:
        """A probe's status and whole answer, within a time and a size. `request` goes as JSON."""
        body = None if request is None else msgspec.json.encode(request)
        call = self.call(path, body, "ace-probe")
        try:
            async with asyncio.timeout(seconds):
                await call.start()
                page = await call.read_rest(limit=limit)
        except TimeoutError:
            raise UpstreamTimeout(f"no answer to {path} within {seconds:.0f} s") from None
        finally:
            call.abort("the probe is over")
        return call.status, page

    @abstractmethod
    async def close(self) -> None:
        """Call it when no call is running."""

    def close_idle(self) -> None:  # noqa: B027
        """Closes connections that have been idle too long. Call it periodically."""
