"""`ace-fleet simulate`."""

import gzip
import json

import pytest
from click.testing import CliRunner

from ace_fleet.commands.simulate import simulate
from gateway.simulator.routers import ROUTERS
from radix_cache import POLICIES
from tests.gateway.simulator.traces import line, saved

TRACE = saved([line([1, 2], 1000), line([1, 3], 1000, at=60_000)])


def run(*arguments, trace=TRACE):
    return CliRunner().invoke(simulate, arguments, input=trace)


def test_json_has_the_hit_rate_in_tokens(tmp_path):
    (path := tmp_path / "named wrongly.jsonl").write_bytes(gzip.compress(TRACE))
    report = json.loads(run(str(path), "--capacity-tokens", "1024", "--json").stdout)
    assert (report["hit_rate"], report["requests"], report["cached_tokens"]) == (0.256, 2, 512)


def test_the_table_has_a_row_for_each_engine():
    rows = run("-", "--engines", "2", "--routing", "round_robin").stdout.splitlines()
    assert rows[2].split() == ["2", "1", "1,000", "0", "0.0%"]
    assert rows[3].split() == ["all", "2", "2,000", "0", "0.0%"]


@pytest.mark.parametrize("typed", ["1500000", "1,500,000", "1_500_000", " 1.5M", "1500k"])
def test_a_capacity_is_read_as_people_type_it(typed):
    report = json.loads(run("-", "--capacity-tokens", typed, "--json").stdout)
    assert report["capacity_tokens"] == 1_500_000


@pytest.mark.parametrize("typed", ["-1", "0", "1.500", "lots"])
def test_a_doubtful_capacity_is_refused(typed):
    result = run("-", "--capacity-tokens", typed)
    assert result.exit_code == 2
    assert "Invalid value for '--capacity-tokens'" in result.stderr


def test_a_bad_line_ends_it_with_one_line_and_no_report():
    result = run("-", "--json", trace=TRACE + b"oops\n")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "line 3" in result.stderr


def test_it_offers_every_policy_and_routing():
    types = {option.name: option.type for option in simulate.params}
    assert set(types["policy"].choices) == set(POLICIES)
    assert set(types["routing"].choices) == set(ROUTERS)


def test_agents_add_turns_and_waits_to_the_json():
    trace = saved([line([1, 2], 1000), line([1, 3, 4], 1500, at=60_000)])
    report = json.loads(run("-", "--agents", "2", "--no-queue", "--json", trace=trace).stdout)
    assert report["turns_per_hour"] == report["requests"] > 100
    assert 0 < report["ttft_p50_ms"] <= report["ttft_p99_ms"] <= report["ttft_max_ms"]
    assert (report["agents"], report["queue"], report["engines"]) == (2, False, 1)


def test_agents_whose_prompts_fit_no_engine_are_refused():
    result = run("-", "--agents", "2", "--capacity-tokens", "600")
    assert result.exit_code == 1
    assert "fits no engine" in result.stderr
