"""What a worker makes of a deployment's options, and of those that it leaves out."""

import json

import pytest
from msgspec import structs

from bus.model_facts import ModelFacts, StateLayers
from tests.workers.fake_program import install, starts
from tests.workers.hosting import hosting, placement
from tests.workers.models.folders import ENCODER, SMALL, THINKING, write_adapter, write_model
from tests.workers.runtimes.command_lines import LLAMA_8B, command, value_of
from workers.machine.executables import allowed_executables


async def started_with(worker, folder, wanted):
    count = len(starts(folder))
    await worker.want()
    await worker.reach()
    await worker.want(wanted)
    await worker.reach("ready")
    return starts(folder)[count]


async def test_a_named_runtime_gets_its_task_and_parsers_from_the_model(worker, tmp_path):
    async def flags(model, *names, **options):
        start = await started_with(worker, tmp_path, placement(model=model, **options))
        return [value_of(name, start["arguments"]) for name in names], start["arguments"]

    chat = write_model(tmp_path / "chat", SMALL, THINKING)
    parsers = ("--tool-call-parser", "--reasoning-parser")
    found, arguments = await flags(chat, *parsers, reasoning_parser="none")
    assert found == ["hermes", None]
    assert {"--enable-auto-tool-choice", "--enable-prefix-caching"} <= set(arguments)
    assert (await flags(chat, *parsers, runtime="sglang"))[0] == ["auto", "auto"]
    found, arguments = await flags(write_model(tmp_path / "bert", ENCODER, None), "--runner")
    assert found == ["pooling"]
    assert "--enable-prefix-caching" not in arguments


async def test_adapters_and_a_template_reach_vllm_as_data(worker, tmp_path):
    adapter = write_adapter(tmp_path / "a=b,c --port", 24)
    template = "/etc/passwd{{ tools }}<tool_call><function="
    model = write_model(tmp_path / "m", SMALL)
    wanted = placement(model=model, lora_adapters={"sql": adapter}, chat_template=template)
    start = await started_with(worker, tmp_path, wanted)
    arguments = start["arguments"]
    assert json.loads(value_of("--lora-modules", arguments)) == {"name": "sql", "path": adapter}
    assert value_of("--max-lora-rank", arguments) == "32"
    assert start["files"][value_of("--chat-template", arguments)] == template
    assert value_of("--tool-call-parser", arguments) == "qwen3_coder"


async def test_extra_args_and_env_need_the_workers_consent(worker, tmp_path, secret):
    env = secret.encrypt_mapping({"LD_PRELOAD": "x"})
    for wanted in (
        placement(extra_args=["--trust-remote-code"]),
        structs.replace(placement(1), encrypted_env=env),
        structs.replace(placement(2, runtime="ace"), encrypted_env=env),
    ):
        await worker.want()
        await worker.reach()
        await worker.want(wanted)
        [engine] = await worker.reach("failed")
        assert "start it with --allow-extra-args" in engine.status.detail
    assert starts(tmp_path) == []


async def test_a_build_gets_extra_args_and_env_and_its_log_hides_them(rig, tmp_path, secret):
    (tmp_path / "nightly").mkdir()
    usual, nightly = install(tmp_path, "vllm"), install(tmp_path / "nightly", "vllm")
    allowed = allowed_executables([f"vllm={usual}", f"vllm@nightly={nightly}"])
    env = {"HF_TOKEN": "hf_0123456789", "OMP_NUM_THREADS": "7"}
    # The stand-in prints its files, as an engine may print its environment.
    wanted = placement(build="nightly", extra_args=["--seed", "1"], chat_template=env["HF_TOKEN"])
    wanted = structs.replace(wanted, encrypted_env=secret.encrypt_mapping(env))
    async with hosting(rig, allowed, allow_extra_args=True) as worker:
        start = await started_with(worker, tmp_path / "nightly", wanted)
        assert start["arguments"][-2:] == ["--seed", "1"]
        assert env.items() <= start["env"].items()
        assert "--seed 1" in await worker.log()  # the end of a command of over 500 characters
        assert "[HF_TOKEN]" in await worker.log()
        assert env["HF_TOKEN"] not in await worker.log()
    assert starts(tmp_path) == []


@pytest.mark.parametrize("runtime", ["vllm", "sglang"])
def test_an_engine_fetches_media_only_if_its_destination_allows_it(runtime):
    def hosts(media_urls):
        arguments = command(runtime, media_urls=media_urls).arguments
        assert runtime == "vllm" or "--no-allow-local-media-files" in arguments
        return value_of("--allowed-media-domains", arguments)

    assert [hosts(each) for each in ("none", "public", "any")] == ["none.invalid", None, None]


def test_a_host_tier_is_given_to_each_runtime_in_its_own_unit():
    def given(runtime, flag, **options):
        return value_of(flag, command(runtime, host_kv_tokens=2**17, **options).arguments)

    offloading = json.loads(given("vllm", "--kv-transfer-config", gpus=2))
    assert offloading["kv_connector_extra_config"]["cpu_bytes_to_use"] == 16 << 30  # of all GPUs
    assert given("sglang", "--hicache-size", gpus=2) == "9"  # GB, of each
    assert given("llamacpp", "--cache-ram") == "16384"


def test_a_hybrids_cache_is_given_to_vllm_in_bytes():
    state = StateLayers(count=32, conv_values=0, recurrent_values=1000)
    hybrid = structs.replace(LLAMA_8B, state=state, max_model_len=1000)
    arguments = command("vllm", hybrid, kv_tokens=4000).arguments
    assert "--num-gpu-blocks-override" not in arguments
    request_bytes = 1000 * 2**17 + 3 * 32 * 2**16  # each state fills one block
    assert value_of("--kv-cache-memory-bytes", arguments) == str(4 * request_bytes)


def test_speculation_takes_a_draft_then_the_models_own_layers_then_the_prompt():
    def methods(facts=LLAMA_8B, **options):
        vllm = value_of("--speculative-config", command("vllm", facts, **options).arguments)
        sglang = value_of("--speculative-algorithm", command("sglang", facts, **options).arguments)
        return vllm and next(iter(json.loads(vllm).values())), sglang

    assert methods() == methods(draft_model="org/d", speculation=False) == (None, None)
    assert methods(draft_model="org/m-eagle3") == ("org/m-eagle3", "EAGLE3")
    assert methods(ModelFacts(has_draft_layers=True), speculation=True) == ("mtp", "NEXTN")
    assert methods(speculation=True) == ("ngram", "NGRAM")
