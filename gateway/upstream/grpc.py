"""gRPC to one ACE engine: the same paths and bodies as over HTTP, on one shared channel."""

import asyncio
from typing import Any
from urllib.parse import urlsplit

import grpc
import msgspec

from bus import engine
from gateway.tracing import Trace
from gateway.upstream.call import Call, Transport, Unreachable, UpstreamError, look_up
from gateway.upstream.redaction import Redaction

_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
)


class GrpcTransport(Transport):
    def __init__(self, url: str, credential: str) -> None:
        self.redaction = Redaction(credential)
        self.needs_look_up = True  # the host's addresses may have changed
        self._parts = urlsplit(url)
        self._authorization = ("authorization", f"Bearer {credential}")
        self._target = ""
        self._channel: Any = None

    def call(
        self, path: str, body: bytes | None = None, request_id: str = "", trace: Trace = ()
    ) -> Call:
        request = msgspec.msgpack.encode(engine.Call(path, body or b""))
        return GrpcCall(self, request, (self._authorization, ("x-request-id", request_id), *trace))

    async def method(self) -> Any:
        """The channel gets addresses, since grpc would resolve a name without the SSRF check."""
        if self.needs_look_up:
            target = _target(await look_up(self._parts.hostname or ""), self._parts.port)
            self.needs_look_up = False
            if target != self._target:
                self._target, outdated = target, self._channel
                self._channel = grpc.aio.insecure_channel(target, _OPTIONS)
                if outdated:
                    await outdated.close()
        return self._channel.unary_stream(engine.GRPC_METHOD)

    async def close(self) -> None:
        if self._channel:
            await self._channel.close()


class GrpcCall(Call):
    def __init__(self, transport: GrpcTransport, request: bytes, metadata: Trace) -> None:
        self._transport = transport
        self._request = request
        self._metadata = metadata
        self._rpc: Any = None
        self._failure: str | None = None

    async def start(self) -> None:
        method = await self._transport.method()
        if self._failure:
            raise UpstreamError(self._failure)
        self._rpc, self._request = method(self._request, metadata=self._metadata), b""
        try:
            head = msgspec.msgpack.decode(await self.read(), type=engine.Head)
        except msgspec.DecodeError:
            raise UpstreamError("it does not answer as an ACE engine") from None
        self.status, self.content_type = head.status, head.content_type.encode()

    async def read(self) -> bytes:
        try:
            while (message := await self._rpc.read()) == b"":
                pass
        except grpc.aio.AioRpcError as error:
            details = (error.details() or error.code().name).encode(errors="replace")
            cause = self._transport.redaction.of_error(details).decode(errors="replace")
            if "failed to connect" in cause:
                self._transport.needs_look_up = True
                refused = "refused" in cause
                raise Unreachable(
                    "connection refused" if refused else cause, refused=refused
                ) from None
            raise UpstreamError(cause) from None
        except asyncio.CancelledError:
            # grpc raises CancelledError in the reader of a cancelled call, too.
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise UpstreamError(self._failure or "its channel was closed") from None
        return message if isinstance(message, bytes) else b""

    def abort(self, cause: str) -> None:
        self._failure = cause
        if self._rpc:
            self._rpc.cancel()


def _target(addresses: list[str], port: int | None) -> str:
    """A target lists addresses of one family."""
    if ipv4 := [f"{each}:{port}" for each in addresses if ":" not in each]:
        return "ipv4:" + ",".join(sorted(ipv4))
    return "ipv6:" + ",".join(sorted(f"[{each}]:{port}" for each in addresses))
