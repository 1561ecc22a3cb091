"""A fleet with one vLLM replica, whose tree must predict what each request reuses."""

import asyncio
import json
import random
import urllib.request
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from operator import eq

import msgspec
import psutil

from benchmarks.rig.fleet import Role
from benchmarks.rig.process import until
from benchmarks.rig.running_fleet import clean_environment
from bus.link import Link
from bus.secret import Secret
from bus.topics import TREES
from fleet.live.mirror import TreeMirror
from tests.messages import assistant, system, user
from tests.parts import SECRET_KEY, wait_for

TOKEN, PASSWORD = "a-token-for-tests", "a password for tests"
TENANTS = ("acme", "globex")
START_SECONDS = 600
WORDS = "the river bank opens at nine and a ferry leaves for every island 42 times".split()  # noqa: SIM905


@contextmanager
def fleet_of(folder, redis, *worker_flags):
    shared = clean_environment() | {"REDIS_URL": redis.url, "ACE_SECRET_KEY": SECRET_KEY}
    shared |= {"ACE_DATA_DIR": str(folder / "data"), "GLOO_SOCKET_IFNAME": "lo"}
    shared["HF_HUB_OFFLINE"] = "1"  # a model is either made up or in a folder
    gateway = Role("gateway", "127.0.0.1", folder, shared, "gateway")
    worker = Role("worker", "127.0.0.1", folder, shared, "worker", "--name=w", *worker_flags)
    own = {"ACE_ADMIN_TOKEN": TOKEN, "ACE_ADMIN_PASSWORD": PASSWORD, "ACE_GATEWAY_URL": gateway.url}
    control = Role("control", "127.0.0.1", folder, shared | own, "control")
    with ExitStack() as stack:
        for role in (control, gateway, worker):
            stack.enter_context(role)
        fleet = Fleet(redis, control, gateway, worker)
        control.wait_until(fleet.lists_its_worker)
        yield fleet


class Fleet:
    def __init__(self, redis, control, gateway, worker):
        self.redis, self.control, self.gateway, self.worker = redis, control, gateway, worker

    def admin(self, path, body=None, method=None):
        with _call(f"{self.control.url}/api/v1/{path}", TOKEN, body, method) as reply:
            return json.loads(reply.read() or "null")

    def post(self, path, key, body):
        return _call(f"{self.gateway.url}/v1/{path}", key, body)

    def lists_its_worker(self):
        with suppress(OSError):
            return self.admin("workers")["results"]

    def deploy(self, name, **deployment):
        self.admin("deployments", {"name": name, "replicas": 1, **deployment})
        self.admin("routing_rules", {"model_alias": name, "destination": name})

    def tree(self):
        return next(iter(self.admin("cache/tree")["endpoints"]), None)

    def engine_processes(self):
        def is_engine(process):
            with suppress(psutil.Error):
                return "--kv-events-config" in process.cmdline()

        engines = filter(is_engine, self.worker.process_tree())
        return [each for engine in engines for each in (engine, *engine.children(recursive=True))]


def _call(url, key, body=None, method=None):
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, headers, method=method)
    return urllib.request.urlopen(request, timeout=START_SECONDS)


class Traffic:
    """Conversations, repeats and completions of two tenants, who send the same system prompts.

    Reports hold no tokens, but name the node on which each request ended. So a prompt must reuse
    what it shares with an earlier one, as far as that one's path is still in the tree.
    """

    def __init__(self, fleet, tokenize, block_tokens):
        self.fleet, self.tokenize, self.block_tokens = fleet, tokenize, block_tokens
        self.keys = {
            name: fleet.admin("dev_keys", {"name": name, "tenant": name})["key"] for name in TENANTS
        }
        self.random = random.Random(17)
        self.rules = [self._text(300), self._text(170)]
        self.conversations = []
        self.sent = {}  # each request's tenant and tokens, by its id
        self.checked = {}  # each request's cached tokens, and the most that it could have reused
        self.evictions = 0
        self._mirror, self._cursor, self._reported = TreeMirror("", exact=True), b"", set()

    def await_empty_tree(self):
        def is_ready():
            tree = self.fleet.tree()
            ours = tree and any(node["tenant"] in TENANTS for node in tree["nodes"])
            return tree and tree["exact"] and tree["capacity_tokens"] and not ours

        until(is_ready, f"an exact, empty tree; see {self.fleet.worker.log}", START_SECONDS)
        self._read_reports()

    def check(self, requests):
        """Sends requests one at a time. Afterwards, control must show the same tree."""
        for _ in range(requests):
            tenant, body = self._next()
            predicted, most = self._predict(tenant, self.tokenize(body))
            request_id, cached = self.send(tenant, body)
            assert cached == predicted, f"request {len(self.sent)}: {cached}, not {predicted}"
            self.checked[request_id] = cached, most
            self.await_reports(request_id)

        def is_shown():
            self._read_reports()
            nodes = (self.fleet.tree() or {"nodes": []})["nodes"]
            return {it["node_id"]: it for it in nodes} == msgspec.to_builtins(self._mirror.nodes)

        wait_for(is_shown)
        assert self.fleet.tree()["exact"]

    def send_unchecked(self, requests):
        return [self.send(*self._next())[0] for _ in range(requests)]

    def send(self, tenant, body):
        path = "chat/completions" if "messages" in body else "completions"
        with self.fleet.post(path, self.keys[tenant], body) as reply:
            text, request_id = reply.read().decode(), reply.headers["x-request-id"]
        chunks = list(map(json.loads, text.split("data:")[1:-1] if body["stream"] else [text]))
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        prompt, usage = self.tokenize(body), chunks[-1]["usage"]
        assert usage["prompt_tokens"] == len(prompt)
        reply = [token for choice in choices for token in choice.get("token_ids") or ()]
        self.sent[request_id] = tenant, prompt + reply[:-1]  # a reply's last token has no KV
        return request_id, (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)

    def await_reports(self, *request_ids):
        wait_for(lambda: self._read_reports() or self._reported.issuperset(request_ids))

    def _text(self, words):
        return " ".join(self.random.choices(WORDS, k=words))

    def _next(self):
        choose, draw = self.random.choice, self.random.random()
        body = {"model": "chat", "max_tokens": choose((1, 4, 40)), "stream": choose((False, True))}
        body["return_token_ids"] = True
        if body["stream"]:
            body["stream_options"] = {"include_usage": True}
        if draw < 0.1:
            return choose(TENANTS), body | {"prompt": f"{choose(self.rules)} {self._text(40)}"}
        if draw < 0.3 or len(self.conversations) < 8:
            opening = [system(choose(self.rules)), user(self._text(100))]
            self.conversations.append((choose(TENANTS), opening))
            tenant, messages = self.conversations[-1]
        else:
            tenant, messages = choose(self.conversations[-8:])
            if draw < 0.85 and len(messages) < 12:
                messages += [assistant("Noted."), user(self._text(choose((5, 60, 130))))]
        return tenant, body | {"messages": list(messages)}

    def _predict(self, tenant, tokens):
        nodes, held = self._mirror.nodes, defaultdict(int)
        for node_id, node in nodes.items():
            for request_id in self._mirror.requests.through(node_id, nodes, len(self.sent)):
                assert node.tenant == self.sent[request_id][0]
                held[request_id] += node.tokens
        predicted = most = 0
        for request_id, (sender, earlier) in self.sent.items():
            shared = sum(takewhile(bool, map(eq, tokens[:-1], earlier))) if sender == tenant else 0
            shared -= shared % self.block_tokens
            predicted, most = max(predicted, min(shared, held[request_id])), max(most, shared)
        return predicted, most

    def _read_reports(self):
        async def read():
            async with Link(self.fleet.redis.url, Secret(SECRET_KEY)) as link:
                return await link.oldest(TREES, TREES.max_entries, self._cursor)

        for self._cursor, reports in asyncio.run(read()):
            for report in reports:
                assert report.whole or self._mirror.continues(report)
                self._mirror.apply(report, whole=report.whole)
                self._reported.update(request_id for request_id, _ in report.requests)
                self.evictions += sum(event.kind == "evict" for event in report.events)


def check_through_restarts(traffic, requests):
    """The tree must be right again after a restart of Redis, of the engine and of the worker."""
    fleet = traffic.fleet
    fleet.redis.stop()
    unreported = traffic.send_unchecked(3)
    fleet.redis.start()
    traffic.await_reports(*unreported)
    traffic.check(requests)

    for process in fleet.engine_processes():
        process.kill()
    traffic.await_empty_tree()
    traffic.check(requests)

    fleet.worker.kill()
    fleet.worker.start()
    traffic.await_empty_tree()
    traffic.check(requests)


def miss_reasons(traffic):
    """The reasons that control gives for the checked requests that reused less than they could."""

    def reason(request_id):
        with suppress(OSError):
            record = traffic.fleet.admin(f"requests/{request_id}")
            assert "probably evicted" not in json.dumps(record)
            return record["diagnosis"] and record["miss_reason"]

    short = [
        request_id
        for request_id, (cached, most) in traffic.checked.items()
        if most - cached >= max(2 * traffic.block_tokens, 100)
    ]
    return [wait_for(lambda: reason(each)) for each in short]  # noqa: B023
