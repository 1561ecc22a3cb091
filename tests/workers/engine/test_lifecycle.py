"""An engine downloads, starts, refuses to start, and stops, and says so line by line."""

import asyncio
import json
import shutil
import socket

import pytest

from benchmarks.rig.process import free_port
from tests.messages import user
from tests.workers.engine.hub import GATED, Hub
from tests.workers.engine.parts import CHAT, EngineProcess, chat, endless


@pytest.fixture
def hub(tiny_chat_model, tmp_path):
    files = {path.name: path.read_bytes() for path in tiny_chat_model.iterdir()}
    unsupported = json.loads(files["config.json"]) | {"architectures": ["GPT2LMHeadModel"]}
    base = files | {"tokenizer_config.json": b"{}"}
    repositories = {
        "someone/tiny": files | {"pytorch_model.bin": b"x", "README.md": b"x"},
        "someone/base": base,
        "someone/unsupported": base | {"config.json": json.dumps(unsupported).encode()},
        "someone/gguf": {"model.gguf": b"x"},
        GATED: files,
    }
    with Hub(repositories, tmp_path) as hub:
        yield hub
        hub.shutdown()


def refusal(model, redis_url, **options):
    with EngineProcess(model, redis_url, **options) as engine:
        detail = engine.until("failed").detail
        assert engine.process.wait() == 3
        assert engine.process.stdout.read() == b""
    return detail


def test_a_model_is_downloaded_once_with_progress(hub, redis_url, tiny_chat_model):
    with EngineProcess("someone/tiny", redis_url, environment=hub.environment) as engine:
        engine.until("ready")
    *downloading, loading, _ = engine.statuses
    shares = [status.progress for status in downloading]
    assert shares == sorted(shares)
    assert shares[0] == 0 < shares[1] < shares[-1] == 1
    assert "MB" in downloading[-1].detail
    assert loading.state == "loading"
    assert set(hub.fetched) == {path.name for path in tiny_chat_model.iterdir()}

    hub.calls = 0
    with EngineProcess(" someone/tiny/ ", redis_url, environment=hub.environment) as engine:
        engine.until("loading")
        engine.process.terminate()
        engine.until("stopping")
        assert engine.process.wait() == 0
    assert (hub.calls, engine.statuses[0].state) == (0, "loading")


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("someone/unknown", {}, "check its spelling"),
        ("not a model", {}, "check its spelling"),
        ("./missing", {}, "not a folder"),
        ("~no-such-user/model", {}, "not a folder"),
        (GATED, {}, "HF_TOKEN"),
        ("someone/gguf", {}, "model.safetensors"),
        ("someone/base", {}, "no chat template"),
        ("someone/unsupported", {}, "LlamaForCausalLM"),
        ("someone/tiny", {"kv_tokens": 10**12}, "lower --kv-tokens to"),
    ],
)
def test_a_refusal_is_one_line_before_any_weights(hub, redis_url, model, options, cause):
    assert cause in refusal(model, redis_url, environment=hub.environment, **options)
    assert "model.safetensors" not in hub.fetched


def test_no_network(hub, redis_url):
    environment = hub.environment | {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    assert "check the network" in refusal("someone/tiny", redis_url, environment=environment)


def test_torn_weights(tiny_chat_model, tmp_path, redis_url):
    folder = shutil.copytree(tiny_chat_model, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"torn")
    assert "download the model again" in refusal(folder, redis_url)


def test_a_missing_extra_is_named(tmp_path, redis_url):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    assert "[engine]" in refusal("any", redis_url, environment={"PYTHONPATH": str(tmp_path)})


async def test_sigterm_finishes_open_calls_and_takes_no_more(tiny_chat_model, redis_url):
    begun, may_finish = asyncio.Event(), asyncio.Event()

    async def slow_body():
        yield b" "
        begun.set()
        await may_finish.wait()
        yield json.dumps(chat([user("Hello")])).encode()

    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        EngineProcess(
            tiny_chat_model, redis_url, kv_tokens=160, port=taken.getsockname()[1]
        ) as engine,
    ):
        ready = engine.until("ready")
        assert ready.capacity_tokens == ready.max_model_len == 160
        async with engine.session() as session:
            slow = asyncio.ensure_future(session.post(CHAT, data=slow_body()))
            await begun.wait()
            stream = await session.post(CHAT, json=endless(stream=True))
            engine.process.terminate()
            assert engine.until("stopping").url == ready.url
            assert (await engine.post(chat([user("Hello")])))[0] == 503
            may_finish.set()
            assert b'"finish_reason":"length"' in await stream.read()
            assert (await (await slow).json())["usage"]["completion_tokens"] == 4
        assert engine.process.wait() == 0
