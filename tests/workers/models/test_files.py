"""Reading a model from a folder, a GGUF file or a hub, and saying why it cannot be read."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf
import pytest
from huggingface_hub import constants

from benchmarks.rig.process import free_port
from bus.model_facts import AttentionLayers, ModelQuery
from tests.workers.models.folders import ENCODER, LLAMA_8B, write_adapter, write_gguf, write_model
from workers.models.facts import _recently_described, read_facts
from workers.models.files import UnreadableModel
from workers.models.queries import read_model


def facts_of(model, token=None, **query):
    return read_facts(ModelQuery(model=str(model), **query), token)


class Hub(BaseHTTPRequestHandler):
    """Serves each folder of `root` as the repository org/FOLDER. `org/gated` needs a token."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        _, repo, *rest = path.removeprefix("/api/models").strip("/").split("/")
        folder = self.server.root / repo
        if not folder.exists():
            return self.answer(404, code="RepoNotFound")
        if not rest:
            return self.answer(200, json.dumps({"id": f"org/{repo}", "sha": "0" * 40}).encode())
        if rest[0] == "tree":
            sizes = {each.name: each.stat().st_size for each in folder.iterdir()}
            files = [{"type": "file", "path": n, "size": s, "oid": "0"} for n, s in sizes.items()]
            return self.answer(200, json.dumps(files).encode())
        if repo == "gated" and self.headers["Authorization"] != "Bearer hf_allowed":
            return self.answer(401, code="GatedRepo")
        self.server.fetched.append(rest[-1])
        return self.answer(200, (folder / rest[-1]).read_bytes())

    def answer(self, status, body=b"", code=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Error-Code", code)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *ignored):
        pass


def use_hub(monkeypatch, port, cache):
    url = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    _recently_described.cache_clear()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.fetched = tmp_path, []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        use_hub(monkeypatch, server.server_port, tmp_path / "cache")
        yield server
        server.shutdown()


def test_a_hub_model_is_measured_without_fetching_its_weights(hub, tmp_path):
    write_model(tmp_path / "m", LLAMA_8B, weight_bytes=16_000_000_000)
    (tmp_path / "m" / "consolidated.safetensors").write_bytes(b"the same weights again")
    facts = facts_of("org/m")
    assert (facts.weight_bytes, facts.tool_parser) == (16_000_000_000, "hermes")
    assert sorted(hub.fetched) == ["config.json", "tokenizer_config.json"]
    assert not (tmp_path / "cache").exists()


def test_a_gated_model_needs_its_token_and_a_missing_one_is_named(hub, tmp_path):
    write_model(tmp_path / "gated", LLAMA_8B)
    with pytest.raises(UnreadableModel, match="org/gated is gated; accept its terms"):
        facts_of("org/gated")
    assert facts_of("org/gated", "hf_allowed").task == "generate"
    with pytest.raises(UnreadableModel, match="org/typo is neither a folder nor on the"):
        facts_of("org/typo")


def test_without_the_hub_only_a_model_that_was_downloaded_whole_is_read(tmp_path, monkeypatch):
    use_hub(monkeypatch, free_port(), tmp_path)
    for name, weight_bytes in (("whole", 1000), ("partial", 0)):
        repo = tmp_path / f"models--org--{name}"
        write_model(repo / "snapshots" / "abc", LLAMA_8B, weight_bytes=weight_bytes)
        (repo / "refs").mkdir()
        (repo / "refs" / "main").write_text("abc")
    assert facts_of("org/whole").weight_bytes == 1000
    with pytest.raises(UnreadableModel, match="check the network"):
        facts_of("org/partial")


def test_a_gguf_repository_gives_the_file_that_llama_cpp_would_load(hub, tmp_path):
    (tmp_path / "m").mkdir()
    usual = write_gguf(tmp_path / "m" / "m-Q4_K_M.gguf").stat().st_size
    first = write_gguf(tmp_path / "m" / "m-Q8_0-00001-of-00002.gguf").stat().st_size
    (tmp_path / "m" / "m-Q8_0-00002-of-00002.gguf").write_bytes(bytes(500))
    (tmp_path / "m" / "mmproj-Q8_0.gguf").write_bytes(bytes(7))
    facts = facts_of("org/m")
    assert (facts.is_gguf, facts.weight_bytes, facts.max_model_len) == (True, usual, 8192)
    assert facts.attention == (AttentionLayers(count=4, kv_heads=2, head_values=64),)
    assert facts_of("org/m:q8_0").weight_bytes == first + 500
    with pytest.raises(UnreadableModel, match=r"It has m-Q4_K_M\.gguf"):
        facts_of("org/m:IQ1_S")


def test_the_task_follows_from_the_files(tmp_path):
    scorer = ENCODER | {"architectures": ["BertForSequenceClassification"]}
    (tmp_path / "decoder").mkdir()
    (tmp_path / "decoder" / "modules.json").write_text("[]")
    mean = gguf.PoolingType.MEAN
    models = {
        write_model(tmp_path / "chat", LLAMA_8B): "generate",
        write_model(tmp_path / "encoder", ENCODER, None): "embed",
        write_model(tmp_path / "decoder", LLAMA_8B): "embed",
        write_model(tmp_path / "scorer", scorer, None): "rerank",
        write_model(tmp_path / "other", ENCODER | {"architectures": ["XForRanking"]}, None): None,
        write_gguf(tmp_path / "chat.gguf"): "generate",
        write_gguf(tmp_path / "encoder.gguf", "bert", pooling=mean): "embed",
        write_gguf(tmp_path / "scorer.gguf", "bert", "cls.weight", mean): "rerank",
    }
    assert {model: facts_of(model).task for model in models} == models
    assert facts_of(tmp_path / "encoder").attention == ()


def test_adapters_and_a_draft_model_are_read_with_it(tmp_path):
    adapters = (write_adapter(tmp_path / "a", 8), write_adapter(tmp_path / "b", 48))
    draft = write_model(tmp_path / "draft", LLAMA_8B, weight_bytes=700)
    model = write_model(tmp_path / "m", LLAMA_8B)
    facts = facts_of(model, adapters=adapters, draft_model=draft)
    assert (facts.lora_rank, facts.companion_bytes) == (48, 700)
    with pytest.raises(UnreadableModel, match="is not a LoRA adapter"):
        facts_of(model, adapters=(draft,))
    with pytest.raises(UnreadableModel, match="Deploy its base model"):
        facts_of(adapters[0])


def test_what_is_not_a_model_is_named_and_never_quoted(tmp_path):
    (tmp_path / "config.json").write_text("a secret")
    (tmp_path / "files").mkdir()
    whole = write_gguf(tmp_path / "files" / "m.gguf").read_bytes()
    (tmp_path / "cut.gguf").write_bytes(whole[:100])
    (tmp_path / "huge.gguf").write_bytes(whole[:24] + b"\xff" * 8)
    for model, words in (
        (tmp_path, "is not a JSON object"),
        (tmp_path / "config.json", "neither a folder nor a GGUF file"),
        (tmp_path / "absent", "There is no"),
        (tmp_path / "files", "Give one, such as m.gguf"),
        (tmp_path / "cut.gguf", "not a whole GGUF file"),
        (tmp_path / "huge.gguf", "not a whole GGUF file"),
    ):
        with pytest.raises(UnreadableModel, match=words) as refusal:
            facts_of(model)
        assert "secret" not in str(refusal.value)


async def test_a_config_with_absurd_values_is_a_problem_and_not_a_crash(tmp_path, secret):
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "num_experts"), 2**31 - 1)
    huge = await read_model(ModelQuery(model=write_model(tmp_path, LLAMA_8B | sizes)), secret)
    assert "makes no sense" in huge.problem
    odd = LLAMA_8B | {"architectures": ["A\0\ud800<b>"]}
    report = await read_model(ModelQuery(model=write_model(tmp_path, odd)), secret)
    assert report.facts.ace_problem == "does not serve the architecture Ab"


async def test_a_token_pasted_with_a_space_works_and_is_never_quoted(hub, tmp_path, secret):
    write_model(tmp_path / "gated", LLAMA_8B)
    env = secret.encrypt_mapping({"HF_TOKEN": "hf_allowed "})
    report = await read_model(ModelQuery(model="org/gated", encrypted_env=env), secret)
    assert (report.problem, report.facts.task) == ("", "generate")
