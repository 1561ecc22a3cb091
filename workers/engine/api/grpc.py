"""Serve the API over gRPC: one streaming method, whose messages `bus.engine` defines."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
import msgspec

from bus.engine import GRPC_METHOD, Call
from workers.engine.api.protocol import MAX_BODY_BYTES
from workers.engine.api.service import Service

_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
    ("grpc.so_reuseport", 0),  # with port reuse, two engines could share a port
]


@asynccontextmanager
async def serve_grpc(service: Service, address: str, grace: float) -> AsyncIterator[int]:
    """Yields the port. On leaving, gives running calls `grace` seconds to finish."""

    async def handle(message: bytes, context: "grpc.aio.ServicerContext[bytes, bytes]") -> None:
        try:
            call = msgspec.msgpack.decode(message, type=Call)
        except msgspec.DecodeError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"Not a msgpack Call: {error}")

        async def read_body() -> bytes:
            return call.body

        metadata = context.invocation_metadata() or ()
        authorization = next((str(value) for key, value in metadata if key == "authorization"), "")
        async with service.answer(call.path, authorization, read_body) as reply:
            await context.write(msgspec.msgpack.encode(reply.head))
            await context.write(reply.body)
            if reply.rest is not None:
                async for events in reply.rest:
                    await context.write(events)

    _, service_name, method = GRPC_METHOD.split("/")
    handler = grpc.method_handlers_generic_handler(
        service_name, {method: grpc.unary_stream_rpc_method_handler(handle)}
    )
    server = grpc.aio.server(handlers=[handler], options=_OPTIONS)
    port = server.add_insecure_port(address)
    await server.start()
    try:
        yield port
    finally:
        await server.stop(grace)
