"""Two real engines hold sessions, and move caches at a drain, a restart and a split prefill."""

import json
import random
import time
from contextlib import suppress
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from benchmarks.cache.rolling_restart import Load
from benchmarks.rig.running_fleet import RunningFleet
from benchmarks.rig.tiny_model import save_tiny_model
from tests.messages import assistant, user
from tests.parts import wait_for


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    flags = [f"--model={save_tiny_model(folder / 'model')}", "--engines=2", "--kv-tokens=32768"]
    with RunningFleet(folder, *flags, "--dtype=float32") as running:
        yield running


class Turn:
    def __init__(self, fleet, *messages, key=None, **fields):
        body = {"model": "default", "messages": messages, "max_tokens": 8, "temperature": 0}
        headers, text = call(fleet, "POST", "v1/chat/completions", key or fleet.key, body | fields)
        reply = json.loads(text)
        self._fleet, usage = fleet, reply["usage"]
        self.id, self.endpoint = headers["x-request-id"], headers["x-ace-endpoint"]
        self.text = reply["choices"][0]["message"]["content"]
        self.prompt = usage["prompt_tokens"]
        self.cached = usage["prompt_tokens_details"]["cached_tokens"]

    @property
    def miss_reason(self):
        def judged():
            try:
                record = self._fleet.admin(f"requests/{self.id}")
            except HTTPError:
                return None
            return record["miss_reason"] != "unknown" and record

        return wait_for(judged)["miss_reason"]


def question(seed):
    return user(random.Random(seed).randbytes(400).hex())


def call(fleet, method, path, credential, body=None):
    """The reply's headers and body."""
    headers = {"Authorization": f"Bearer {credential}", "Content-Type": "application/json"}
    data = body and json.dumps(body).encode()
    with urlopen(Request(f"{fleet.url}/{path}", data, headers, method=method)) as reply:
        return reply.headers, reply.read().decode()


def patch(fleet, path, **body):
    call(fleet, "PATCH", f"api/v1/{path}", fleet.token, body)


def endpoints(fleet):
    return {each["url"]: each for each in fleet.admin("endpoints")["results"]}


def counter(fleet, name):
    _, page = call(fleet, "GET", "metrics", fleet.token)
    return float(page.partition(f"\nace_gateway_{name}_total ")[2].split()[0])


def test_a_session_holds_its_path_until_its_own_tenant_closes_it(fleet):
    def held():
        nodes = [node for each in fleet.admin("cache/tree")["endpoints"] for node in each["nodes"]]
        return {node["tenant"] for node in nodes if node["retention"] == "session"}

    other = fleet.new_key("other")
    for key in (fleet.key, other):
        assert Turn(fleet, question(0), key=key, session_id="one name").cached == 0
        Turn(fleet, question(0), key=key, session_id="one name")  # a first turn holds nothing
    wait_for(lambda: held() == {"default", "other"})
    call(fleet, "DELETE", "v1/sessions/one%20name", other)
    wait_for(lambda: held() == {"default"})
    again = Turn(fleet, question(0), key=other)
    assert again.cached >= again.prompt - 16


def test_a_turn_that_leaves_a_drained_engine_takes_its_cache_along(fleet):
    first = Turn(fleet, question(1))
    path = f"endpoints/{endpoints(fleet)[first.endpoint]['id']}"
    patch(fleet, path, draining=True)
    wait_for(lambda: all(Turn(fleet, user(f"{n}?")).endpoint != first.endpoint for n in range(9)))
    history = question(1), assistant("I see."), user("Go on.")
    second = Turn(fleet, *history)
    patch(fleet, path, draining=False)

    assert second.endpoint != first.endpoint
    assert (second.cached >= first.prompt, second.miss_reason) == (True, None)
    cold = Turn(fleet, *history, key=fleet.new_key("another tenant"))
    assert (cold.cached, cold.text) == (0, second.text)


async def test_a_rolling_restart_fails_no_request_and_keeps_the_hit_rate(fleet):
    quiet, rolling = await Load(fleet, users=8, pause=0.25).compare(quiet_turns=8)
    assert (quiet.failed, rolling.failed) == (0, 0)
    assert rolling.hit_rate >= 0.8 * quiet.hit_rate > 0.5


def test_split_prefill_gives_the_same_text_and_counts_no_hand_over_as_a_hit(fleet):
    whole = Turn(fleet, question(2))
    (deployment,) = fleet.admin("deployments")["results"]
    options = {**deployment["options"], "prefill_replicas": 1}
    patch(fleet, f"deployments/{deployment['id']}", options=options)

    def splits():
        time.sleep(0.25)
        with suppress(HTTPError):  # the engines start anew
            Turn(fleet, question(None))
        return counter(fleet, "split_prefills")

    wait_for(splits, seconds=200)
    key, before = fleet.new_key("split"), counter(fleet, "split_prefills")
    first = Turn(fleet, question(2), key=key)
    second = Turn(fleet, question(2), assistant("I see."), question(3), key=key)
    assert counter(fleet, "split_prefills") == before + 2
    assert (first.text, first.cached, first.miss_reason) == (whole.text, 0, "first_seen")
    assert first.prompt <= second.cached < first.prompt + 16
    assert (second.endpoint, second.miss_reason) == (first.endpoint, None)
