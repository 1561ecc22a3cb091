"""A grpc:// endpoint is served as one over HTTP is."""

import asyncio

import grpc
import msgspec
import pytest

from bus.catalog import Destination
from bus.engine import DIRECTIVE_FIELD, GRPC_METHOD, Call, Head
from tests.messages import user
from tests.parts import eventually


@pytest.fixture
async def bridge(rig):
    """A gRPC server that hands each call on to the mock engine."""
    engine = await rig.start(owned_by="ace")

    async def relay(raw, context):
        call = msgspec.msgpack.decode(raw, type=Call)
        headers = dict(context.invocation_metadata())
        method, url = "POST" if call.body else "GET", engine.url + call.path
        async with rig.http.request(method, url, data=call.body, headers=headers) as reply:
            yield msgspec.msgpack.encode(Head(reply.status, reply.content_type))
            async for chunk in reply.content.iter_any():
                yield chunk

    _, service, name = GRPC_METHOD.split("/")
    handlers = {name: grpc.unary_stream_rpc_method_handler(relay)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(service, handlers)])
    url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    await rig.publish(destinations=(Destination(name="pool", endpoints=(url,)),))
    yield server
    await server.stop(None)


async def test_replies_streams_and_refusals_come_through(rig, bridge):
    engine = rig.engines[0]
    answer = await rig.chat()
    assert answer.json["choices"][0]["message"]["content"] == engine.reply
    assert answer.endpoint.startswith("grpc://")
    assert (await rig.chat(stream=True)).events[-1] == "[DONE]"
    assert DIRECTIVE_FIELD in engine.requests[0].body
    assert engine.requests[0].headers["authorization"] == f"Bearer {rig.secret.engine_token}"
    engine.refusal = (400, {"error": {"message": "no"}})
    assert (await rig.chat()).status == 400


async def test_the_trace_and_the_request_id_travel_as_metadata(rig, bridge):
    parent = f"00-{'a' * 32}-{'b' * 16}-01"
    body = {"model": "chat", "messages": [user("Hi")]}
    answer = await rig.post(body, headers={"traceparent": parent})
    sent = rig.engines[0].requests[0].headers
    assert (sent["traceparent"], sent["x-request-id"]) == (parent, answer.headers["x-request-id"])


@pytest.mark.parametrize("fault", ["hang", "stall"])
async def test_a_hang_up_cancels_the_call(rig, bridge, fault):
    engine = rig.engines[0]
    engine.fault = fault
    request = asyncio.create_task(rig.chat(stream=True))
    await eventually(lambda: engine.active)
    request.cancel()
    await eventually(lambda: engine.cancelled == 1)
    assert (await rig.usage(1))[0].status == 499


async def test_a_server_that_stops_breaks_its_streams_and_is_taken_out(rig, bridge):
    rig.engines[0].fault = "stall"
    async with rig.open({"model": "chat", "messages": [user("Hi")], "stream": True}) as response:
        await bridge.stop(None)
        assert b"engine_failed" in await response.read()
    await eventually(lambda: not rig.gateways[0].healthy_endpoints("pool"))
    assert (await rig.chat()).status == 503
