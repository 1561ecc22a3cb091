"""gRPC carries the same calls as HTTP."""

import json
import re

import grpc
import msgspec
import pytest

from bus.engine import Call, Head
from tests.messages import user
from tests.workers.engine.parts import CHAT, chat, grpc_call


async def over_grpc(engine, call, **options):
    async with grpc_call(engine, msgspec.msgpack.encode(call), **options) as replies:
        head, *body = [reply async for reply in replies]
    return msgspec.msgpack.decode(head, type=Head), b"".join(body)


def comparable(body):
    return re.sub(rb'"chatcmpl-\w+"|"created":\d+', b"", body)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {}),
        (CHAT, {"stream": True}),
        (CHAT, {"n": 2}),
        ("/v1/models", {}),
        ("/health", {}),
        ("/elsewhere", {}),
    ],
)
async def test_replies_are_those_of_http(engine, path, fields):
    body = json.dumps(chat([user("Hello")], **fields)).encode()
    head, reply = await over_grpc(engine, Call(path, body))
    async with engine.session() as session, session.post(path, data=body) as response:
        assert head == Head(response.status, response.content_type)
        assert comparable(reply) == comparable(await response.read())


async def test_the_token_is_demanded(engine):
    assert (await over_grpc(engine, Call("/v1/models"), token="wrong"))[0].status == 401
    assert (await over_grpc(engine, Call("/health"), token="wrong"))[0].status == 200


async def test_a_message_that_is_no_call_is_refused(engine):
    async with grpc_call(engine, b"nonsense") as replies:
        assert await replies.code() == grpc.StatusCode.INVALID_ARGUMENT
