import openai
import pytest

from benchmarks.rig.running_fleet import RunningFleet
from tests.ace_fleet.chat import Conversation
from tests.ace_fleet.command import ace_fleet, doctor, rest
from tests.mock_engine import MockEngine
from tests.parts import wait_for
from tests.upgrade.frozen import (
    FROZEN,
    PASSWORD,
    UPSTREAM_KEY,
    ask_tiny,
    point_at,
    rows,
    sign_in,
    sql,
    thaw,
    with_disk_tier,
)


@pytest.mark.parametrize("kept_as", ["folder", "backup"])
@pytest.mark.parametrize("version", sorted(each.name for each in FROZEN.iterdir()))
def test_what_a_released_version_stored_still_serves(version, kept_as, tmp_path):
    data = tmp_path / "data"
    if kept_as == "folder":
        flags = with_disk_tier(thaw(version, data))
    else:
        flags = ["--no-engine"]
        ace_fleet("restore", FROZEN / version / "backup.zip", f"--data-dir={data}")
    with MockEngine().in_thread() as engine, MockEngine().in_thread() as drained:
        facts = point_at(data, version, engine, drained)
        with RunningFleet(tmp_path, *flags) as fleet:
            assert not any((fleet.key, fleet.token, fleet.printed("Admin password")))
            admin = rest(fleet.url, facts["token"])
            for path, expected in facts["listings"].items():
                found = [
                    {name: row[name] for name in expected[0]} for row in admin(path)["results"]
                ]
                assert [row for row in expected if row not in found] == [], path
            assert {key["priority"] for key in admin("dev_keys")["results"]} == {"normal"}
            assert {each["max_queue_seconds"] for each in admin("destinations")["results"]} == {240}

            if version == "0.1.0":
                assert admin("destinations")["results"][0]["media_urls"] == "public"

            assert sign_in(fleet.url, "viewer", PASSWORD)
            assert Conversation(fleet.url, facts["key"], "Hi.").say("Hi.").endpoint == engine.url
            assert engine.requests[-1].headers["authorization"] == f"Bearer {UPSTREAM_KEY}"
            with pytest.raises(openai.AuthenticationError):
                Conversation(fleet.url, facts["revoked_key"], "Hi.").say("Hi.")
            wait_for(lambda: any(b"Be brief." in each.raw for each in engine.requests))  # the pin
            if kept_as == "folder":
                assert ask_tiny(fleet, facts["key"]).cached >= facts["tokens_on_disk"]


@pytest.mark.slow
def test_what_a_later_version_stored_is_left_alone(tmp_path):
    data = thaw("0.1.0", tmp_path / "data")
    sql(data, "INSERT INTO django_migrations VALUES (999, 'fleet', '9999_later', '2999-01-01')")
    before = rows(data)
    up = ("up", "--no-engine", "--port=0", f"--data-dir={data}")
    assert "later version" in doctor("--role=up", f"--data-dir={data}", status=1)["database"]
    assert "later version" in ace_fleet(*up, status=1)
    (data / "format").write_text("2\n")
    assert "has format 2" in ace_fleet(*up, status=1)
    assert rows(data) == before
