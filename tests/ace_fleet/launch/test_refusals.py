"""What `up` cannot do, it says in one line, and it loses nothing."""

import socket

import pytest

from benchmarks.rig.process import free_port
from benchmarks.rig.running_fleet import RunningFleet
from tests.parts import MODEL


def refusal(folder, *flags, **environment):
    fleet = RunningFleet(folder, *flags, environment=environment)
    assert fleet.process.wait(120) == 1
    [line] = fleet.output.splitlines()
    return line


def test_a_taken_port(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is already in use" in refusal(tmp_path, f"--port={port}")


@pytest.mark.slow
def test_too_little_memory(tmp_path):
    line = refusal(tmp_path, f"--model={MODEL}", "--kv-tokens=10000000000")
    assert "memory" in line
    assert "--kv-tokens" in line


@pytest.mark.slow
def test_a_missing_model_leaves_the_credentials_for_the_next_start(tmp_path):
    assert "no-such-model" in refusal(tmp_path, "--model=~no-such-user/no-such-model")
    with RunningFleet(tmp_path, "--no-engine") as fleet:
        assert fleet.printed("Admin password")
        assert fleet.key
        assert len(fleet.admin("dev_keys")["results"]) == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("REDIS_URL", "localhost:6379"),
        ("REDIS_URL", "redis://127.0.0.1:{closed_port}"),
        ("DATABASE_URL", "nonsense"),
        ("ACE_SECRET_KEY", "short"),
    ],
)
def test_a_bad_variable(tmp_path, name, value):
    value = value.format(closed_port=free_port())
    assert name in refusal(tmp_path, "--no-engine", **{name: value})


def test_a_second_up_on_one_folder_and_a_start_without_the_first_secret(tmp_path):
    (first := tmp_path / "first").mkdir()
    data = f"--data-dir={first / 'data'}"
    with RunningFleet(first, "--no-engine", environment={"ACE_SECRET_KEY": "x" * 32}):
        assert "Another `ace-fleet up`" in refusal(tmp_path, "--no-engine", data)
    assert "another ACE_SECRET_KEY" in refusal(tmp_path, "--no-engine", data)
    assert not (first / "data" / "secret_key").exists()
