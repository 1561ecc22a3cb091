"""A steady mix of requests, sent as a load balancer would, and what became of each."""

import itertools
import json
import random
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any, Self
from urllib.parse import urlsplit

from benchmarks.rig.fleet import ALIAS, Fleet

TIMEOUT_SECONDS = 120
_CONVERSATIONS = 8
_TURNS = 4
_ABORTED_SHARE = 0.1


@dataclass
class Call:
    path: str
    body: dict[str, Any]
    disconnects: bool = False  # after the first event
    gateway: str = ""
    connected_at: float = 0.0
    endpoint: str = ""
    request_id: str = ""
    error: str = ""
    answered: threading.Event = field(default_factory=threading.Event)  # headers, or an error


class Traffic:
    """An open-loop load: requests start on schedule, even while earlier ones hang."""

    def __init__(self, fleet: Fleet, per_second: float) -> None:
        self._fleet = fleet
        self._pause = 1 / per_second
        self._calls: list[Future[Call]] = []
        self._turn = itertools.count()
        self._stopping = threading.Event()
        self._clients = ThreadPoolExecutor(512)
        self._sender = threading.Thread(target=self._keep_sending)

    def __enter__(self) -> Self:
        self._sender.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stopping.set()
        self._sender.join()
        self._clients.shutdown()

    def calls(self) -> list[Call]:
        return [call.result() for call in self._calls]

    def open_stream(self) -> Call:
        """Returns while a long reply is under way, for a fault to cut."""
        call = _chat([{"role": "user", "content": "Go on."}], max_tokens=3000, stream=True)
        self._start(call)
        call.answered.wait()
        return call

    def _keep_sending(self) -> None:
        rng = random.Random()  # unseeded: prompts of an earlier run would all be cached
        histories: list[list[dict[str, str]]] = [[] for _ in range(_CONVERSATIONS)]
        while not self._stopping.wait(self._pause):
            history = rng.choice(histories)
            if len(history) >= 2 * _TURNS:
                history.clear()
            history.append({"role": "user", "content": rng.randbytes(24).hex()})
            self._start(_any_call(list(history), rng))
            history.append({"role": "assistant", "content": "I see."})

    def _start(self, call: Call) -> None:
        self._calls.append(self._clients.submit(self._send, call))

    def _send(self, call: Call) -> Call:
        headers = {"Authorization": f"Bearer {self._fleet.key}"}
        connection = None
        try:
            connection = self._connect(call)
            connection.request("POST", call.path, json.dumps(call.body), headers)
            with connection.getresponse() as reply:
                call.request_id = reply.getheader("x-request-id", "")
                call.endpoint = reply.getheader("x-ace-endpoint", "")
                call.answered.set()
                call.error = _error_in(reply, call)
        except (OSError, HTTPException) as error:
            call.error = repr(error)
        finally:
            call.answered.set()
            if connection:
                connection.close()
        return call

    def _connect(self, call: Call) -> HTTPConnection:
        """Connects to the gateways in round robin, skipping one that refuses the connection."""
        gateways = self._fleet.gateways
        first = next(self._turn) % len(gateways)
        for gateway in gateways[first:] + gateways[:first]:
            connection = HTTPConnection(urlsplit(gateway.url).netloc, timeout=TIMEOUT_SECONDS)
            call.gateway, call.connected_at = gateway.url, time.monotonic()
            try:
                connection.connect()
            except ConnectionRefusedError:
                continue
            return connection
        raise ConnectionRefusedError("No gateway listens.")


def _chat(messages: list[dict[str, str]], **fields: object) -> Call:
    body = {"model": ALIAS, "messages": messages, "ignore_eos": True, **fields}
    return Call("/v1/chat/completions", body)


def _any_call(history: list[dict[str, str]], rng: random.Random) -> Call:
    system = "You answer briefly, and only from what you were told. " * 2
    messages = [{"role": "system", "content": system}, *history]
    stream, kind = rng.random() < 0.5, rng.random()
    if kind < _ABORTED_SHARE:
        call = _chat(messages, max_tokens=500, stream=True)
        call.disconnects = True
        return call
    if kind < 0.25:
        body = {"model": ALIAS, "system": system, "messages": history, "max_tokens": 6}
        return Call("/v1/messages", body | {"stream": stream})
    return _chat(messages, max_tokens=6, stream=stream)


def _error_in(reply: HTTPResponse, call: Call) -> str:
    if reply.status != 200:
        return f"{reply.status}: {reply.read().decode()}"
    if call.disconnects:
        return "" if reply.readline().startswith(b"data:") else "no first event"
    body = reply.read().rstrip()
    if not call.body["stream"]:
        return "" if "usage" in json.loads(body) else "no usage"
    whole = body.endswith((b"[DONE]", b'"message_stop"}')) and b'{"error"' not in body
    return "" if whole else f"the stream ended in {body[-200:]!r}"
