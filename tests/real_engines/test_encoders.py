"""A fleet serves an embedding and a rerank model on real vLLM and llama.cpp."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError

import openai
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from ace_fleet.launch.redis_server import find_redis_server
from benchmarks.peers.bert_gguf_file import write_bert_gguf
from benchmarks.rig.process import until
from tests.messages import user
from tests.parts import RedisServer, wait_for
from tests.real_engines.conftest import START_SECONDS
from tests.workers.kv_events.following_fleet import fleet_of

MODELS = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 km2.",
    "The capital of France is Paris.",
    "A ferry leaves for the islands at nine, and comes back at noon. " * 12,
]

pytestmark = pytest.mark.timeout(START_SECONDS + 300)


@pytest.fixture(scope="module")
def folders():
    wanted = ["*.json", "*.txt", "model.safetensors"]
    return {
        task: Path(snapshot_download(name, allow_patterns=wanted)) for task, name in MODELS.items()
    }


@pytest.fixture(scope="module", params=["llamacpp", "vllm"])
def fleet(request, folders, tmp_path_factory):
    runtime, folder = request.param, tmp_path_factory.mktemp(request.param)
    is_vllm = runtime == "vllm"
    executable = request.getfixturevalue(f"{runtime if is_vllm else 'llama_server'}_executable")
    with (
        RedisServer(find_redis_server()) as redis,
        fleet_of(folder, redis, f"--runtime={runtime}={executable}") as fleet,
    ):
        fleet.runtime, fleet.key = runtime, fleet.admin("dev_keys", {"name": "rag"})["key"]
        for task, model in folders.items():
            options = {"dtype": "float32", "eager": True} if is_vllm else {}
            model = model if is_vllm else write_bert_gguf(model, folder / f"{task}.gguf")
            fleet.deploy(task, model=str(model), runtime=runtime, options=options)

        def are_healthy():
            return [each["healthy"] for each in fleet.admin("endpoints")["results"]] == [True] * 2

        until(are_healthy, f"both replicas; see {fleet.worker.log}", START_SECONDS)
        yield fleet


def post(fleet, path, **body):
    try:
        reply = fleet.post(path, fleet.key, body)
    except HTTPError as refusal:
        reply = refusal
    with reply:
        return reply.status, json.load(reply), reply.headers["x-request-id"]


def recorded(fleet, request_id):
    def record():
        with suppress(HTTPError):
            return fleet.admin(f"requests/{request_id}")

    return wait_for(record)


@torch.no_grad()
def test_vectors_agree_with_transformers(fleet, folders):
    inputs = AutoTokenizer.from_pretrained(folders["embed"])(TEXTS, padding=True).data
    inputs = {name: torch.tensor(value) for name, value in inputs.items()}
    states = AutoModel.from_pretrained(folders["embed"])(**inputs).last_hidden_state
    expected = torch.nn.functional.normalize((states * inputs["attention_mask"][..., None]).sum(1))

    client = openai.OpenAI(base_url=f"{fleet.gateway.url}/v1", api_key=fleet.key, max_retries=0)
    reply = client.embeddings.create(model="embed", input=TEXTS)
    error = (torch.tensor([each.embedding for each in reply.data]) - expected).abs().max()
    print(f"{fleet.runtime}: vectors differ by at most {error:.1e}")
    assert error < 1e-3
    record = recorded(fleet, reply._request_id)
    assert (record["prompt_tokens"], record["miss_reason"]) == (
        inputs["attention_mask"].sum(),
        None,
    )


@torch.no_grad()
def test_scores_agree_with_transformers(fleet, folders):
    tokenizer = AutoTokenizer.from_pretrained(folders["rerank"])
    inputs = tokenizer([QUERY] * len(TEXTS), TEXTS, padding=True, return_tensors="pt")
    if fleet.runtime == "llamacpp":  # it gives a document the query's token type
        inputs["token_type_ids"].zero_()
    model = AutoModelForSequenceClassification.from_pretrained(folders["rerank"])
    expected = model(**inputs).logits[:, 0]

    _, reply, request_id = post(fleet, "rerank", model="rerank", query=QUERY, documents=TEXTS)
    order = [each["index"] for each in reply["results"]]
    scores = torch.tensor([each["relevance_score"] for each in reply["results"]])
    error = (scores - expected[order]).abs().max()
    print(f"{fleet.runtime}: scores differ by at most {error:.1e}")
    assert order == expected.argsort(descending=True).tolist()
    assert error < 1e-2
    assert recorded(fleet, request_id)["prompt_tokens"] == inputs["attention_mask"].sum()


def test_wrong_requests_are_refused_and_a_burst_is_served(fleet):
    status, reply, _ = post(fleet, "chat/completions", model="embed", messages=[user("Hello")])
    assert (status, "/v1/embeddings" in reply["error"]["message"]) == (400, True)
    assert post(fleet, "embeddings", model="rerank", input="Hello")[0] == 400
    for path, body in (
        ("embeddings", {"model": "embed", "input": ["word " * 700]}),
        ("rerank", {"model": "rerank", "query": QUERY, "documents": ["word " * 700]}),
    ):
        status, reply, _ = post(fleet, path, **body)
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded"), reply

    with ThreadPoolExecutor(16) as clients:
        calls = [
            clients.submit(post, fleet, "embeddings", model="embed", input=TEXTS) for _ in range(32)
        ]
    assert {call.result()[0] for call in calls} == {200}
    assert all(each["healthy"] for each in fleet.admin("endpoints")["results"])
    assert fleet.tree() is None
    if fleet.runtime == "vllm":  # llama.cpp is sent no more requests than it has slots
        waits = [recorded(fleet, call.result()[2])["queue_ms"] for call in calls]
        assert waits.count(0) >= 4


def test_checks_know_an_encoder(fleet):
    for deployment in fleet.admin("deployments")["results"]:
        body = {name: deployment[name] for name in ("model", "runtime")}
        found = fleet.admin("deployments/check", body | {"name": "another"})
        assert found["options"]["task"] == deployment["name"]
        is_poor = (fleet.runtime, deployment["name"]) == ("llamacpp", "rerank")
        assert any("token types" in note for note in found["notes"]) == is_poor
