"""`ace-fleet bench` against a server on a socket."""

import gzip
import json
import random

import pytest
from click.testing import CliRunner

from ace_fleet.commands.bench import bench
from benchmarks.rig.process import free_port
from replay.ceiling import ceilings
from replay.workload import Conversation
from tests.mock_engine import MockEngine


@pytest.fixture
def engine():
    with MockEngine().in_thread() as engine:
        yield engine


def run(*arguments, **options):
    return CliRunner().invoke(bench, [*map(str, arguments)], catch_exceptions=False, **options)


def figures(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def line(*texts, **fields):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=False)]
    return json.dumps({"messages": messages} | fields, ensure_ascii=False)


def test_the_figures_are_those_that_the_server_saw(engine):
    report = figures("agent", "--url", engine.url, "--key", " k ", "--model", "m")
    seen = engine.requests
    assert report["requests"] == len(seen) == 32
    assert report["hit_rate"] == sum(r.cached_tokens for r in seen) / report["prompt_tokens"]
    assert report["prompt_tokens"] == sum(r.prompt_tokens for r in seen)
    assert report["hit_rate"] == pytest.approx(report["reuse_ceiling"], abs=0.02)
    assert [(turn["turn"], turn["requests"]) for turn in report["by_turn"]] == [
        (turn, 4) for turn in range(1, 9)
    ]
    assert (report["concurrency"], report["think_time"], report["max_tokens"]) == (1, 0, 16)
    assert 0 < report["ttft_p50_ms"] <= report["ttft_p99_ms"]
    assert {(r.headers["authorization"], r.body["model"]) for r in seen} == {("Bearer k", "m")}


def test_each_reply_is_a_request_with_the_recorded_history(engine):
    tools = [{"type": "function", "function": {"name": "look"}}]
    figures("-", "--url", engine.url, input=line("a", "b", "c", "d", "e", tools=tools))
    sent = ["".join(m["content"] for m in request.body["messages"]) for request in engine.requests]
    assert sent == ["a", "abc"]
    assert engine.requests[0].body["tools"] == tools


def test_users_run_side_by_side_and_cold_runs_start_with_nothing(engine):
    engine.token_seconds, most = 0.002, []
    engine.respond = lambda body: most.append(engine.active)
    rates = [
        figures("chat", "--url", engine.url, "--concurrency=3", *flags)["hit_rate"]
        for flags in ([], [], ["--cold"])
    ]
    assert max(most) == 3
    assert rates[1] > 0.9 > rates[2]


@pytest.mark.parametrize("form", ["{}/v1", "{}/v1/", " {}/v1/chat/completions", "{}/"])
def test_a_url_as_people_type_it(engine, form):
    url = form.format(engine.url.removeprefix("http://"))
    assert figures("unique", "--url", url, "--conversations=1")["requests"] == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(engine, tmp_path, encoding):
    path = tmp_path / "mine.jsonl.gz"
    path.write_bytes(gzip.compress(f"{line('né', 'b')}\r\n\r\n{line('c')}\r\n".encode(encoding)))
    assert figures(path, "--url", engine.url)["requests"] == 2
    assert engine.requests[0].body["messages"][0]["content"] == "né"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{line('a')}\n{{", "line 2"),
        ('{"messages": [{"content": "a"}]}', "message 0 has no role"),
        (line("a", "b").replace("assistant", "Assistant"), "message 1 has the role 'Assistant'"),
        ('{"messages": []}', "messages"),
        ('{"hash_ids": [1]}', "ace-fleet simulate"),
        ('{"messages": ' + "[" * 100_000, "line 1"),
        ("\n", "no conversations"),
    ],
    ids=range(7),
)
def test_a_bad_workload_is_refused_before_anything_is_sent(engine, text, cause):
    result = run("-", "--url", engine.url, input=text)
    assert (result.exit_code, engine.requests) == (1, [])
    assert cause in result.stderr


def test_a_wrong_key_or_address_stops_the_replay(engine):
    engine.refusal = 401, {"error": {"message": "No such key.\x1b[2J"}}
    assert "401: No such key.[2J Check --key" in run("chat", "--url", engine.url).stderr
    assert len(engine.requests) == 1
    assert "Check --url" in run("chat", "--url", f"127.0.0.1:{free_port()}").stderr


def test_prompts_that_are_too_long_are_counted_and_left_out(engine):
    engine.max_model_len = 100
    text = line("a", "b", "c" * 1000, "d")
    result = run("-", "--url", engine.url, input=text)
    assert result.exit_code == 0
    assert "too long for the model: 1 prompt." in result.stdout


def test_a_stream_that_breaks_is_a_failure_and_no_timing(engine):
    engine.fault = "die"
    result = run("unique", "--url", engine.url, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["failed"], report["ttft_p50_ms"]) == (1, 12, None)


def test_a_server_that_reports_no_reuse_gets_no_hit_rate(engine):
    engine.reports_cached = False
    assert figures("chat", "--url", engine.url)["hit_rate"] is None
    assert "--enable-prompt-tokens-details" in run("chat", "--url", engine.url).stdout


def test_the_plot_is_drawn(engine, tmp_path):
    assert run("chat", "--url", engine.url, "--plot", tmp_path / "a.svg").exit_code == 0
    assert "Prompt tokens reused" in (tmp_path / "a.svg").read_text()
    assert run("chat", "--url", engine.url, "--plot", tmp_path / "a.txt").exit_code == 2


def test_a_workload_without_turns_is_drawn_by_request(engine, tmp_path):
    result = run("rag", "--url", engine.url, "--plot", tmp_path / "a.svg")
    assert "turn" not in result.stdout
    assert "request, in the order sent" in (tmp_path / "a.svg").read_text()


def test_it_says_when_there_is_nothing_to_draw(engine, tmp_path):
    engine.fault = "die"
    result = run("unique", "--url", engine.url, "--plot", tmp_path / "a.svg")
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert "was not drawn" in result.stderr


def shared(one, other):
    return max(length for length in range(len(one) + 1) if other.startswith(one[:length]))


@pytest.mark.parametrize("seed", range(5))
def test_the_ceiling_is_the_longest_head_shared_with_any_earlier_prompt(seed):
    rng = random.Random(seed)

    def message(role):
        return {"role": role, "content": "".join(rng.choices("ab", k=rng.randint(0, 3))) + "."}

    conversations = [
        Conversation([message(role) for role in ["user", "assistant"] * rng.randint(1, 4)])
        for _ in range(30)
    ]
    turns = [turn for conversation in conversations for turn in conversation.turns()]
    prompts = ["".join(m["role"] + m["content"] for m in turn.messages) for turn in turns]
    assert [(each.reusable, each.total) for each in ceilings(turns)] == [
        (max((shared(prompt, old) for old in prompts[:n]), default=0), len(prompt))
        for n, prompt in enumerate(prompts)
    ]
