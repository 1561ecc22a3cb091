"""`python -m tests.upgrade.freeze` keeps this version's data folder, for every later one to open.

Run it at a release that changes what is stored. What it has written is never edited.
"""

import json
import shutil
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

from safetensors.numpy import load_file, save_file

from benchmarks.rig.running_fleet import RunningFleet
from benchmarks.rig.tiny_model import save_tiny_model
from tests.ace_fleet.chat import Conversation, text
from tests.ace_fleet.command import ace_fleet, rest
from tests.mock_engine import MockEngine
from tests.parts import wait_for
from tests.upgrade.frozen import (
    FROZEN,
    PASSWORD,
    UPSTREAM_KEY,
    ask_tiny,
    rows,
    sign_in,
    sql,
    with_disk_tier,
)

SECRET = "for tests only: this secret is public"

# What the API must go on saying. A field that depends on the running fleet is left out.
LASTING = {
    "destinations": "id name engine endpoints kv_capacity_tokens created_at",
    "model_aliases": "id name",
    "routing_rules": "id model_alias destination upstream_model weight priority tenant dev_key",
    "dev_keys": "id name tenant models rpm tpm max_concurrent expires_at skills created_at",
    "deployments": "id name model replicas runtime worker",
    "cache/pins": "id name model_alias tenant",
    "requests": "endpoint prompt_tokens cached_tokens status miss_reason",
    "plans": "id status points",
    "users": "id username role",
    "api_tokens": "id name role",
}


def configure(admin, engine, drained):
    admin("usage/settings", "PATCH", price_per_million_tokens=0.5)
    endpoints = [engine.url, drained.url]
    admin("destinations", name="outside", endpoints=endpoints, api_key=UPSTREAM_KEY)
    admin("routing_rules", model_alias="default", destination="outside", weight=3)
    options = {"kv_tokens": 4096, "disk_kv_tokens": 8192, "quantization": "int8"}
    admin("deployments", name="hosted", model="org/model", worker="absent", options=options)
    limits = {"rpm": 600, "tpm": 10**6, "max_concurrent": 4, "expires_at": "2999-01-01T00:00:00Z"}
    key = admin("dev_keys", name="Zoë's <key>", tenant="acme", models=["claude-*"], **limits)
    admin("dev_key/skills", dev_key=key["id"], skills={"radix_cache_attention": False})
    admin("routing_rules", model_alias="claude-*", destination="hosted", dev_key=key["id"])
    admin("users", username="viewer", role="read_only", password=PASSWORD)
    admin("api_tokens", name="prometheus", role="read_only")
    [idle] = wait_for(lambda: [e for e in admin("endpoints")["results"] if e["url"] == drained.url])
    admin(f"endpoints/{idle['id']}", "PATCH", draining=True)
    prefix = [{"role": "system", "content": "Be brief."}]
    admin("cache/pins", name="brief", model_alias="default", tenant="default", messages=prefix)


def use(fleet, admin):
    """Returns a key that was revoked."""
    revoked = admin("dev_keys", name="revoked")
    admin(f"dev_keys/{revoked['id']}", "DELETE")
    key = fleet.new_key("chat")
    for day in ("Monday", "Tuesday"):  # the second is a miss
        Conversation(fleet.url, key, f"It is {day}. {text(3000, 0)}").say("Hello.").say("Again.")
    wait_for(lambda: len(admin("requests")["results"]) >= 4)
    plan = admin("plans", engine_counts=[1])
    wait_for(lambda: admin(f"plans/{plan['id']}")["status"] == "done")
    assert sign_in(fleet.url, "viewer", PASSWORD)
    assert not sign_in(fleet.url, "viewer", "a wrong password")
    return revoked["key"]


def fill_disk_tier(scratch, key):
    """Returns how many tokens the next start must find there."""
    weights = save_tiny_model(scratch / "data/model") / "model.safetensors"
    coarse = {name: (values * 2).round() / 2 for name, values in load_file(weights).items()}
    save_file(coarse, weights)  # so that it compresses
    with RunningFleet(scratch, *with_disk_tier(scratch / "data")) as fleet:
        return ask_tiny(fleet, key).usage.prompt_tokens - 1


def main(scratch):
    data, kept = scratch / "data", scratch / "kept"
    for folder in (data, kept):
        folder.mkdir()
    (data / "secret_key").write_text(SECRET)
    with (
        MockEngine(prefill_seconds=1e-5).in_thread() as engine,
        MockEngine().in_thread() as drained,
        RunningFleet(scratch, "--no-engine") as fleet,
    ):
        admin = rest(fleet.url, fleet.token)
        configure(admin, engine, drained)
        facts = {"revoked_key": use(fleet, admin), "key": fleet.key, "token": fleet.token}
        facts["endpoints"] = [engine.url, drained.url]
        facts["listings"] = {
            path: [{name: row[name] for name in names.split()} for row in admin(path)["results"]]
            for path, names in LASTING.items()
        }
    facts["tokens_on_disk"] = fill_disk_tier(scratch, facts["key"])
    empty = [name for name, found in rows(data).items() if not found]
    assert not [name for name in empty if name.startswith("fleet_") and "_user_" not in name], empty
    exported = ace_fleet("export", f"--data-dir={data}")
    (kept / "fleet.yaml").write_text(exported.replace(str(data / "model"), "org/tiny"))
    sql(data, "UPDATE fleet_usagesettings SET retention_days = 36500")  # or its requests expire
    ace_fleet("backup", kept / "backup.zip", f"--data-dir={data}")
    with tarfile.open(kept / "data.tar.xz", "w:xz") as archive:
        archive.add(data, ".")
    (kept / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")
    shutil.copytree(kept, FROZEN / version("ace-fleet"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
