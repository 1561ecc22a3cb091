"""Another project's server as an engine: what it is given, and what it is not."""

import pytest

from bus.catalog import ProgramOptions
from bus.runtimes import ACE, RUNTIMES
from gateway.dialects import DIALECTS
from tests.messages import user
from tests.parts import SECRET_KEY, eventually
from tests.workers.fake_program import install, starts
from tests.workers.hosting import placement
from tests.workers.runtimes.command_lines import command
from workers.machine.executables import allowed_executables
from workers.process.log_tail import MAX_LINE_LENGTH, MAX_LINES, LogTail

EVERY_OPTION = {
    "task": "embed",
    "kv_tokens": 4096,
    "dtype": "bfloat16",
    "max_model_len": 2000,
    "max_running": 3,
    "memory_fraction": 0.5,
    "tool_parser": "hermes",
    "reasoning_parser": "qwen3",
    "eager": True,
    "gpus": 4,
    "pipeline_parallel": 2,
    "expert_parallel": True,
    "quantization": "fp8",
    "kv_dtype": "fp8",
    "host_kv_tokens": 100_000,
    "speculation": False,
    "draft_model": "org/draft",
    "draft_tokens": 5,
    "lora_adapters": {"sql": "org/sql"},
    "chat_template": "{{ messages }}",
}


@pytest.mark.parametrize("runtime", ["vllm", "sglang"])
async def test_an_external_engine_gets_its_own_key_and_dialect(worker, tmp_path, secret, runtime):
    await worker.want(placement(runtime=runtime))
    await worker.served()
    [start], [endpoint] = starts(tmp_path), worker.rig.state.endpoints
    key = secret.program_key("pool")
    assert (endpoint.dialect.name, endpoint.address.credential) == (runtime, key)
    assert key in str([start["env"], start["files"]])
    assert key not in str(start["arguments"])
    assert SECRET_KEY not in str(start)
    assert secret.engine_token not in str(start)
    assert DIALECTS[runtime].report_flag in start["arguments"]
    assert "[key]" in await eventually(worker.log)
    assert key not in await worker.log()

    body = {"model": "chat", "messages": [user("Hello there, " * 40)]}
    assert [(await worker.rig.post(body)).cached > 0 for _ in range(2)] == [False, True]


async def test_a_printed_progress_bar_is_reported_as_progress(worker, tmp_path):
    (tmp_path / "hold").touch()
    await worker.want(placement())

    async def progress():
        return [engine.status.progress for engine in await worker.engines()] == [0.4]

    await eventually(progress)


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        (placement(runtime="llamacpp"), "Start it with --runtime llamacpp=PATH"),
        (placement(model="--trust-remote-code"), "not a plain name"),
        (placement(tool_parser="--config"), "not a plain name"),
        (placement(gpus=64), "It needs 64 GPUs"),
        (placement(model="/no/such/folder"), "has no /no/such/folder"),
    ],
)
async def test_what_may_not_run_is_refused_by_the_worker(worker, tmp_path, wanted, words):
    await worker.want(wanted)
    [engine] = await worker.reach("failed")
    assert words in engine.status.detail
    assert starts(tmp_path) == []


@pytest.mark.parametrize("runtime", sorted(RUNTIMES.keys() - {ACE}))
def test_each_option_that_the_table_lists_changes_the_command(runtime):
    def changes_it(name):
        options = {"speculation": True, name: EVERY_OPTION[name]}
        return command(runtime, **options) != command(runtime, speculation=True)

    of_the_worker = {"build", "extra_args"}
    assert EVERY_OPTION.keys() | of_the_worker == set(ProgramOptions.__struct_fields__)
    listed = set(RUNTIMES[runtime].options)
    assert set(filter(changes_it, listed - of_the_worker)) | of_the_worker == listed


def test_a_setting_names_an_executable_by_path_or_by_name(tmp_path, monkeypatch):
    server = install(tmp_path, "llama-server")
    monkeypatch.setenv("PATH", str(tmp_path))
    found = allowed_executables([" llamacpp ", "", f"vllm = {server}"])
    assert found == {"llamacpp": server, "vllm": server}
    with pytest.raises(ValueError, match="Give it as sglang=/path/to/sglang"):
        allowed_executables(["sglang"])
    with pytest.raises(ValueError, match="not one of vllm, sglang, llamacpp"):
        allowed_executables([f"bash={server}"])


def test_a_log_is_plain_text_of_a_bounded_size():
    log = LogTail(hidden="s3cret", echo=False)
    for part in (b"\x1b[31mred\x1b[0m s3c", b"ret \xff\r\n", b"1%\r2%\r", b"3%\n"):
        log.feed(part)
    assert log.lines() == ("red [key] \ufffd", "3%")
    for _ in range(100):
        log.feed(b"x" * 60_000)
    log.feed(b"\n" + b"line\n" * (MAX_LINES - 1))
    assert len(log.lines()) == MAX_LINES
    assert log.lines()[0] == "x" * MAX_LINE_LENGTH
