"""`ace-fleet bench --compare-skills` against a real fleet."""

import json

from tests.replay.test_bench import run


def test_each_setting_of_the_skills_reuses_what_it_should_and_its_key_is_revoked(fleet):
    flags = ["--url", fleet.url, "--admin-token", fleet.token, "--compare-skills", "--json"]
    result = run("chat", "--conversations=1", "--max-tokens=1", *flags)
    off, static, radix = json.loads(result.stdout)["skills"].values()
    assert (result.exit_code, off["hit_rate"]) == (0, 0)
    assert 0 < static["hit_rate"] < radix["hit_rate"]
    assert radix["by_turn"][0]["cached_tokens"] == 0
    assert not [key for key in fleet.admin("dev_keys")["results"] if key["tenant"] == "bench"]


def test_a_wrong_admin_token_is_named(fleet):
    result = run("chat", "--url", fleet.url, "--admin-token=wrong", "--compare-skills")
    assert result.exit_code == 1
    assert "Check --admin-token" in result.stderr
