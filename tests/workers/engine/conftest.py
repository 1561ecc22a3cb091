"""A tiny random Llama with a real tokenizer, and an engine that serves it."""

import shutil

import pytest

from ace_fleet.launch.redis_server import find_redis_server
from tests.parts import RedisServer
from tests.workers.engine.parts import EngineProcess
from workers.engine.text.vocabulary import read_vocabulary


@pytest.fixture(scope="session")
def vocabulary(model_folder):
    return read_vocabulary(model_folder)


@pytest.fixture(scope="session")
def tiny_chat_model(tmp_path_factory, model_folder):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    folder = tmp_path_factory.mktemp("tiny-chat-model")
    config = LlamaConfig(
        vocab_size=49152,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=8192,
        initializer_range=0.3,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(model_folder / name, folder)
    return folder


@pytest.fixture(scope="package")
def engine_redis():
    with RedisServer(find_redis_server()) as server:
        yield server


@pytest.fixture(scope="package")
def engine(tiny_chat_model, engine_redis):
    """Shared: a test that uses its cache picks a namespace of its own."""
    with EngineProcess(tiny_chat_model, engine_redis.url) as process:
        process.until("ready")
        yield process
