"""gRPC to one ACE engine: the same paths and bodies as over HTTP, on one shared channel."""

import asyncio
from typing import Any

import grpc
import msgspec

from bus import engine
from gateway.upstream.call import Call, Transport, Unreachable, UpstreamError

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
        self._channel = grpc.aio.insecure_channel(url.removeprefix("grpc://"), _OPTIONS)
        self._method: Any = self._channel.unary_stream(engine.GRPC_METHOD)
        self._metadata = (("authorization", f"Bearer {credential}"),)

    def call(self, path: str, body: bytes | None = None, request_id: str = "") -> Call:
        request = msgspec.msgpack.encode(engine.Call(path, body or b""))
        return GrpcCall(self._method(request, metadata=self._metadata))

    async def close(self) -> None:
        await self._channel.close()


class GrpcCall(Call):
    def __init__(self, rpc: Any) -> None:
        self._rpc = rpc
        self._failure: str | None = None

    async def start(self) -> None:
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
            cause = error.details() or error.code().name
            if "failed to connect" in cause:
                refused = "refused" in cause
                raise Unreachable(
                    "connection refused" if refused else cause, refused=refused
                ) from None
            raise UpstreamError(cause) from None
        except asyncio.CancelledError:
            # grpc tells the reader of a cancelled call so by the exception of a cancelled task.
            task = asyncio.current_task()
            if self._failure is None or (task and task.cancelling()):
                raise
            raise UpstreamError(self._failure) from None
        return message if isinstance(message, bytes) else b""

    def abort(self, cause: str) -> None:
        self._failure = cause
        self._rpc.cancel()
