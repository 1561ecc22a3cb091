"""`ace-fleet export` and `ace-fleet apply`, against a running control plane."""

import os
import subprocess
import sys

import pytest
import yaml
from click.testing import CliRunner
from django.conf import settings
from django.core.management import call_command

from ace_fleet.cli import main
from benchmarks.rig.process import free_port
from bus.catalog import EngineOptions
from bus.secret import credential_digest
from fleet.maintenance.bootstrap import prepare
from fleet.maintenance.quick_start import deploy_local
from fleet.models import AuditEntry, Destination, DevKey, RoutingRule
from tests.fleet.control import BACKEND, OUTSIDE, PASSWORD, TOKEN, catalog
from tests.parts import wait_for
from tests.upgrade.frozen import FROZEN

AWKWARD = [
    "no",
    "1.10",
    "=1+1",
    "null",
    "~",
    "007",
    "*",
    "a: b # c",
    "<<",
    "2026-01-01",
    "true",
    "é",
]
FILE = f"""\
destinations:
  - name: gpus
    endpoints: [{OUTSIDE}/v1/]
dev_keys:
  - name: bot
    rpm: 60
    skills: {{radix_cache_attention: off}}
routing_rules:
  - model_alias: 1.10
    destination: gpus
    dev_key: bot
usage:
  price_per_million_tokens: 0.5
"""


@pytest.fixture
def cli(server):
    def run(*words, text=None, status=0, token=TOKEN, url=server.url):
        arguments, environment = [*words, "--url", url], {"ACE_ADMIN_TOKEN": token}
        result = CliRunner().invoke(main, arguments, text, environment, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run


@pytest.fixture
def full_fleet(api):
    options = EngineOptions(kv_tokens=2048)
    deploy_local(model="org/m", alias="default", replicas=1, worker="local", options=options)
    api.patch(f"destinations/{Destination.objects.get().pk}", allowed_fields=["chat_template"])
    api.patch(f"destinations/{Destination.objects.get().pk}", max_in_flight=3, max_queue_seconds=9)
    api.patch(f"deployments/{api.list('deployments')[0]['id']}", idle_seconds=600)
    api.create("destinations", name="gpus", endpoints=[OUTSIDE], api_key="upstream-secret")
    api.patch("usage/settings", price_per_million_tokens=1e-7, currency="€")
    for name in AWKWARD:
        key = api.create("dev_keys", name=name, tenant=name, models=[name])["id"]
        api.create("routing_rules", model_alias=name, destination="gpus", dev_key=key, weight=0)
    for rpm in (1, 2):
        key = api.create("dev_keys", name="twin", rpm=rpm, expires_at="2030-01-01T00:00:00.5")["id"]
        api.patch(f"dev_keys/{key}", priority="batch")
        api.create("routing_rules", **BACKEND, dev_key=key, priority=rpm, overflow_after_seconds=0)


def without(text, title, position):
    document = yaml.safe_load(text)
    del document[title][position]
    return yaml.safe_dump(document)


def test_export_then_apply_changes_nothing(cli, full_fleet):
    text, logged = cli("export"), AuditEntry.objects.count()
    assert "No changes" in cli("apply", "-", "--prune", text=text)
    assert (cli("export"), AuditEntry.objects.count()) == (text, logged)
    assert RoutingRule.objects.filter(made_by_up=True).count() == 1
    stored = Destination.objects.get(name="gpus").encrypted_api_key
    for secret in ("upstream-secret", stored, "sk-ace", DevKey.objects.first().digest):
        assert secret not in text


def test_an_export_recreates_the_fleet_and_prints_new_keys_once(cli, full_fleet):
    text = cli("export")
    call_command("flush", interactive=False, inhibit_post_migrate=True)
    prepare(PASSWORD, TOKEN)
    said = cli("apply", "-", text=text)
    assert cli("export") == text.replace("    has_api_key: true\n", "")
    assert "“gpus” needs its API key" in said
    for line in ("max_in_flight: 3", "max_queue_seconds: 9", "overflow_after_seconds: 0", "batch"):
        assert f" {line}\n" in text
    printed = {credential_digest(word) for word in said.split() if word.startswith("sk-ace-")}
    assert printed == {key.digest for key in catalog().keys}
    assert [key.name for key in catalog().keys] == [*AWKWARD, "twin", "twin"]
    assert cli("apply", "-", "--prune", text=text).startswith("No changes")


@pytest.mark.parametrize("version", sorted(each.name for each in FROZEN.iterdir()))
def test_a_released_versions_export_is_applied_whole(cli, version):
    text = (FROZEN / version / "fleet.yaml").read_text()
    cli("apply", "-", text=text)
    without_secrets = text.replace("    has_api_key: true\n", "")
    given, exported = yaml.safe_load(without_secrets), yaml.safe_load(cli("export"))
    assert exported["usage"].pop("hash_end_users") is False
    assert {title: exported[title] for title in given} == given


def test_a_file_that_lacks_media_urls_leaves_them_as_they_are(cli):
    text = (FROZEN / "0.1.0" / "fleet.yaml").read_text()
    cli("apply", "-", text=text)
    assert {each.media_urls for each in catalog().destinations} == {"none"}
    Destination.objects.update(media_urls="public")  # as the upgrade leaves them
    cli(
        "apply",
        "-",
        text=text.replace(
            "destinations:\n", "destinations:\n  - {name: new, endpoints: [127.0.0.1:1]}\n"
        ),
    )
    settings = {each.name: each.media_urls for each in catalog().destinations}
    assert (settings.pop("new"), set(settings.values())) == ("none", {"public"})


def test_a_dry_run_shows_what_applying_then_does(cli, api):
    cli("apply", "-", text=FILE)
    assert api.list("model_aliases")[0]["name"] == "1.10"
    before, logged = catalog(), AuditEntry.objects.count()
    text = FILE.replace("    rpm: 60\n", "").replace("dev_keys:\n", "dev_keys:\n  - name: new\n")
    foreseen = cli("apply", "-", "--dry-run", text=text)
    assert "~ dev key bot\n    rpm: 60 → null\n+ dev key new\n" in foreseen
    assert "sk-ace" not in foreseen
    assert (catalog(), AuditEntry.objects.count(), DevKey.objects.count()) == (before, logged, 1)
    assert cli("apply", "-", text=text).split("\n\n")[0] == foreseen.split("\n\n")[0]
    assert catalog().keys[0].digest == before.keys[0].digest
    assert api.list("audit_log")[0]["token"] == "admin"


@pytest.mark.parametrize("line", ["", "api_key:", "api_key: ''", "api_key: upstream-secret"])
def test_an_api_key_survives_an_apply(cli, api, line):
    api.create("destinations", name="gpus", endpoints=[OUTSIDE], api_key="upstream-secret")
    stored = Destination.objects.get().encrypted_api_key
    cli("apply", "-", text=FILE.replace("gpus\n", f"gpus\n    engine: vLLM\n    {line}\n", 1))
    assert Destination.objects.values_list("engine", "encrypted_api_key").get() == ("vllm", stored)


def test_only_prune_deletes_and_only_in_the_sections_given(cli, api):
    cli("apply", "-", text=FILE)
    api.create("dev_keys", name="extra")
    api.create("deployments", name="hosted", model="m")
    assert "(--prune deletes these 1):\n  dev_keys: extra" in cli("apply", "-", text=FILE)
    assert "- dev key extra" in cli("apply", "-", "--prune", text=FILE + "model_aliases: []")
    assert ([key.name for key in catalog().keys], catalog().aliases) == (["bot"], ("1.10",))
    assert len(api.list("deployments")) == 1
    nothing = (
        "{destinations: [], deployments: [], model_aliases: [], dev_keys: [], routing_rules: []}"
    )
    cli("apply", "-", "--prune", text=nothing)
    assert (catalog().destinations, catalog().keys, catalog().aliases) == ((), (), ())


def test_prune_refuses_what_is_still_used(cli):
    cli("apply", "-", text=FILE)
    before = catalog()
    for text, problem in (
        (without(FILE, "dev_keys", 0), "routing_rules[0].dev_key: Pruning would delete it"),
        (without(FILE, "destinations", 0), "routing_rules[0].destination: Pruning would"),
        ("destinations: []", "“gpus” is used by routing rule"),
        ("dev_keys: []", "“bot” has routing rules"),
    ):
        assert problem in cli("apply", "-", "--prune", text=text, status=1)
    assert (catalog(), RoutingRule.objects.count()) == (before, 1)


def test_pruning_one_of_two_keys_with_one_name_revokes_that_one(cli, api):
    kept = [api.create("dev_keys", name="twin") for _ in range(2)][1]
    assert "Several keys" in cli("apply", "-", text="dev_keys: [{name: twin}]", status=1)
    cli("apply", "-", "--prune", text=without(cli("export"), "dev_keys", 0))
    assert [key["id"] for key in api.list("dev_keys")] == [kept["id"]]


def test_a_rule_cannot_be_made_a_duplicate_of_another(api):
    api.create("routing_rules", **BACKEND)
    other = f"routing_rules/{api.create('routing_rules', **BACKEND, tenant='t')['id']}"
    assert api.patch(other, weight=2)["weight"] == 2
    assert api.call("PATCH", other, {"tenant": None}).status == 400


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("rpm: 60", "rmp: 60", ":6: dev_keys[0].rmp: Unknown field"),
        ("off}", "maybe}", ":7: dev_keys[0].skills.radix_cache_attention: Must be a valid"),
        (f"    endpoints: [{OUTSIDE}/v1/]\n", "", ":2: destinations[0].endpoints: This field is"),
        ("destination: gpus", "destination: gpu", ":10: routing_rules[0].destination: No dest"),
        ("dev_key: bot", "dev_key: [1]", ":11: routing_rules[0].dev_key: No dev key"),
        ("dev_keys:\n", "dev_keys:\n  - name: ' bot'\n", ":6: dev_keys[1]: An earlier entry"),
        ("dev_keys:\n", "dev_keys:\n  - bot\n", ":5: dev_keys[0]: Expected fields"),
        ("0.5", "-1", ":13: usage.price_per_million_tokens: Ensure"),
        ("usage:", "price:", ":12: price: Unknown section"),
        ("usage:", "version: 2\nusage:", ":12: version: This ACE Fleet reads version 1"),
        ("rpm: 60", "name: again", ":6: `name` was already given on line 5"),
    ],
)
def test_a_mistake_names_its_line_and_field_and_changes_nothing(cli, old, new, said):
    before = cli("export")
    assert said in cli("apply", "-", text=FILE.replace(old, new), status=1)
    assert cli("export") == before


def test_a_file_is_refused_with_the_same_errors_as_rest(cli, api):
    rest = api.call("POST", "destinations", {"name": "d", "endpoints": [OUTSIDE, "ftp://h"]}).body
    text = f"destinations:\n- name: d\n  endpoints:\n  - {OUTSIDE}\n  - ftp://h\n"
    said = cli("apply", "-", text=text, status=1)
    assert f":5: destinations[0].endpoints[1]: {rest['endpoints']['1'][0]}" in said


def test_the_address_and_token_as_people_give_them(cli, api, server, tmp_path):
    for url in (f" 127.0.0.1:{server.port}/", f"{server.url}/api/v1/", f"{server.url}/v1"):
        assert "version: 1" in cli("export", url=url)
    viewer = api.create("api_tokens", name="viewer")["token"]
    assert "version: 1" in cli("export", "--token", viewer, token="")
    assert "read-only" in cli("apply", "-", text=FILE, token=viewer, status=1)
    assert "Set ACE_ADMIN_TOKEN" in cli("export", token="", status=1)
    assert "401" in cli("export", token="wrong", status=1)
    assert "console's own address" in cli("export", url=f"{server.url}/keys", status=1)
    (kept := tmp_path / "fleet.yaml").write_text(FILE)
    assert "running" in cli("export", str(kept), url=f"127.0.0.1:{free_port()}", status=1)
    assert kept.read_text() == FILE


def test_with_no_url_the_data_folder_needs_no_token(api, background):
    (settings.DATA_DIR / "secret_key").write_text(settings.SECRET_KEY + "\n")
    environment = {
        "ACE_DATA_DIR": str(settings.DATA_DIR),
        "DATABASE_URL": os.environ.get("TEST_DATABASE_URL", ""),
    }
    command = [sys.executable, "-m", "ace_fleet", "apply", "-"]
    run = subprocess.run(command, input=FILE, env=environment, text=True, capture_output=True)
    assert "New dev keys" in run.stdout, run.stderr
    wait_for(lambda: catalog() and catalog().aliases == ("1.10",))
    assert api.list("audit_log")[0]["via"] == "command"
