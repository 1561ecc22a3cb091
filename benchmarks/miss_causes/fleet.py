"""`up` with two ACE engines, three llama.cpp servers, and what an operator can do to them."""

import json
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import psutil

from benchmarks.miss_causes.prompts import Message
from benchmarks.peers.gguf_file import write_gguf
from benchmarks.peers.servers import llama_server
from benchmarks.rig.hub_model import SMALL_MODEL, fetch_model
from benchmarks.rig.process import until
from benchmarks.rig.running_fleet import RunningFleet

ACE_KV_TOKENS = 2048
SETTLE_SECONDS = 1.0  # the time that a change is allowed to take

# Each is a destination, and an alias of it. The alias with "-too" after it is a second one.
ACE = "local"
LLAMA = "llama"  # one server, with llama.cpp's own number of slots and its cache in RAM
LLAMA_PAIR = "llama-pair"  # two servers that each hold one prompt
_LLAMA_FLAGS: dict[str, list[list[str]]] = {
    LLAMA: [[]],
    LLAMA_PAIR: [["--parallel", "1", "--cache-ram", "0"]] * 2,
}


class Reply(NamedTuple):
    request_id: str
    endpoint: str
    text: str


class Fleet:
    def __init__(self, stack: ExitStack, folder: Path, executable: Path) -> None:
        self._folder = folder
        gguf = write_gguf(fetch_model(SMALL_MODEL), folder / "model.gguf", "Q8_0")
        self._servers = {
            name: [
                stack.enter_context(
                    llama_server(executable, gguf, folder, 1, "--ctx-size", 4096, *flags)
                )
                for flags in each
            ]
            for name, each in _LLAMA_FLAGS.items()
        }
        self.up = self._start_up()
        stack.callback(lambda: self.up.stop())
        for name, servers in self._servers.items():
            self.up.admin("destinations", {"name": name, "endpoints": [it.url for it in servers]})
        for name in (ACE, *self._servers):
            for alias in (name, f"{name}-too"):
                self.up.admin("routing_rules", {"model_alias": alias, "destination": name})
        self.up.admin("routing_rules", {"model_alias": ACE, "destination": LLAMA, "priority": 1})
        self.key = self.up.admin("dev_keys", {"name": "labelled"})
        self.key_without_skills = self.up.new_key(
            "default", prefix_kv_cache=False, radix_cache_attention=False
        )
        self.up.new_key("neighbour")  # with a second tenant, llama.cpp's prompts get a mark
        self._wait_until_serving()

    def chat(self, alias: str, messages: list[Message], key: str = "") -> Reply:
        with self._post({"model": alias, "messages": messages, "max_tokens": 3}, key) as reply:
            return _reply(reply, json.load(reply)["choices"][0]["message"]["content"] or "Yes.")

    def chat_and_stop(self, alias: str, messages: list[Message]) -> Reply:
        """Hangs up at the stream's first event."""
        long_reply = {"max_tokens": 400, "min_tokens": 400, "ignore_eos": True, "stream": True}
        with self._post({"model": alias, "messages": messages} | long_reply, "") as reply:
            reply.readline()
        time.sleep(SETTLE_SECONDS)
        return _reply(reply, "Well")

    def compare(self, alias: str, messages: list[Message]) -> str:
        """Sends the playground's copy with no cache, and returns the endpoint that served it."""
        turn = {"dev_key": self.key["id"], "model": alias, "messages": messages, "cache": False}
        with self._post(turn | {"max_tokens": 3}, self.up.token, "api/v1/playground/chat") as reply:
            return str(json.loads(reply.readlines()[-1])["endpoint"])

    def flush(self) -> None:
        self.up.admin("cache/flush", {})
        time.sleep(SETTLE_SECONDS)

    def urls(self, destination: str) -> set[str]:
        return {each["url"] for each in self._endpoints() if each["destination"] == destination}

    @contextmanager
    def drained(self, urls: Collection[str]) -> Iterator[None]:
        ids = [each["id"] for each in self._endpoints() if each["url"] in urls]

        def set_draining(draining: bool) -> None:
            for each in ids:
                self.up.admin(f"endpoints/{each}", {"draining": draining}, "PATCH")
            time.sleep(SETTLE_SECONDS)

        set_draining(True)
        yield
        set_draining(False)

    def crash(self, destination: str) -> None:
        """Kills a destination's engines, and waits until they serve again."""
        servers = self._servers.get(destination, [])
        for server in servers:
            server.kill()
        ports = {urlsplit(url).port for url in self.urls(ACE)} if destination == ACE else set()
        for child in psutil.Process(self.up.process.pid).children(recursive=True):
            if any(c.status == "LISTEN" and c.laddr.port in ports for c in child.net_connections()):
                child.kill()
        time.sleep(2 * SETTLE_SECONDS)
        for server in servers:
            server.start()
        self._wait_until_serving()

    def restart_up(self) -> None:
        token = self.up.token
        self.up.stop()
        self.up = self._start_up()
        self.up.token = token  # it is printed only once
        self._wait_until_serving()

    def _start_up(self) -> RunningFleet:
        flags = [f"--model={SMALL_MODEL}", f"--kv-tokens={ACE_KV_TOKENS}", "--eviction=lru"]
        return RunningFleet(self._folder, "--engines=2", *flags).__enter__()

    def _endpoints(self) -> list[dict[str, Any]]:
        return list(self.up.admin("endpoints")["results"])

    def _wait_until_serving(self) -> None:
        until(lambda: sum(each["serving"] for each in self._endpoints()) == 5, "five endpoints")
        time.sleep(SETTLE_SECONDS)

    def _post(self, body: object, key: str, path: str = "v1/chat/completions") -> Any:
        headers = {"Authorization": f"Bearer {key or self.key['key']}"}
        return urlopen(Request(f"{self.up.url}/{path}", json.dumps(body).encode(), headers))


def _reply(response: Any, text: str) -> Reply:
    return Reply(response.headers["x-request-id"], response.headers["x-ace-endpoint"], text)
