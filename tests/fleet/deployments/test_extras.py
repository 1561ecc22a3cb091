"""`extra_args`, `env` and builds: where they may run, and where `env` is never seen."""

import pytest

from bus.presence import WorkerHeartbeat
from bus.topics import WORKERS
from fleet.configuration.document import apply, export
from fleet.models import Deployment
from tests.fleet.control import announce, catalog, every_row
from tests.parts import wait_for

TOKEN = "hf_a_secret_token"


def deploy(api, **options):
    return api.create("deployments", name="d", model="m", runtime="vllm", options=options)


def join(name, *runtimes, allows=True):
    beat = WorkerHeartbeat(name=name, host="h", runtimes=runtimes, allows_extra_args=allows)
    announce(WORKERS, beat)


def test_they_wait_for_a_worker_that_allows_them_and_has_the_build(api, background):
    join("strict", "vllm@new", allows=False)
    join("other", "vllm")
    made = deploy(api, build="new", extra_args=["--seed", 1])
    assert "--runtime vllm@new --allow-extra-args" in made["engines"][0]["detail"]
    join("able", "vllm@new")
    [placement] = wait_for(lambda: catalog().placements)
    assert (placement.worker, placement.program_options.extra_args) == ("able", ["--seed", "1"])


def test_env_reaches_workers_and_is_shown_nowhere(api, console, secret):
    join("w", "vllm")
    made = deploy(api, env={"HF_TOKEN": TOKEN})
    [placement] = catalog().placements
    assert secret.decrypt_mapping(placement.encrypted_env) == {"HF_TOKEN": TOKEN}
    assert (made["options"], made["env_names"]) == ({}, ["HF_TOKEN"])
    pages = [console.get(f"/deployments/{made['id']}/{page}").text for page in ("", "engines/")]
    typed = {"name": "d", "model": "m", "env": f"HF_TOKEN={TOKEN}"}
    pages.append(console.post("/deployments/new/", typed).text)  # its name is taken
    assert TOKEN not in str([made, pages, export(), every_row(), catalog()])
    assert placement.encrypted_env not in str([api.list("audit_log"), export(), pages])


def test_env_is_kept_until_it_is_replaced_or_removed(api, console):
    made = deploy(api, env={"HF_TOKEN": TOKEN})
    path, stored = f"deployments/{made['id']}", Deployment.objects.get().encrypted_env
    api.patch(path, options={"eager": True})
    api.patch(path, options={"env": {"HF_TOKEN": TOKEN}})
    document = export()
    assert apply(document, dry_run=False, prune=False).changes == []
    document["deployments"][0]["options"] = {"env": {"HF_TOKEN": ""}}
    apply(document, dry_run=False, prune=False)
    assert Deployment.objects.get().encrypted_env == stored
    del document["deployments"][0]["options"]
    assert api.patch(path, options={"env": None})["env_names"] == []
    assert "needs its environment" in apply(document, dry_run=False, prune=False).warnings[0]
    document["deployments"][0]["options"] = {"env": {"A": "1"}}
    apply(document, dry_run=False, prune=False)
    assert api.get(path)["env_names"] == ["A"]
    form = {"model": "m", "runtime": "vllm", "replicas": "1", "clear_env": "on"}
    assert console.post(f"/{path}/", form).status_code == 302
    assert api.get(path)["env_names"] == []


@pytest.mark.parametrize(
    ("typed", "arguments"),
    [
        ("--a 1 \\\r\n  --b '{\"x\": 2}' $HOME", ["--a", "1", "--b", '{"x": 2}', "$HOME"]),
        (["--a 1", '--b {"x": 2}', "--c=d e"], ["--a", "1", "--b", '{"x": 2}', "--c=d e"]),
    ],
)
def test_arguments_and_variables_are_taken_as_people_type_them(api, secret, typed, arguments):
    env = "# comment\nexport A='b c'\n\nD = e f\nG=1 H=2\nJ={\"k\":1}"
    assert deploy(api, extra_args=typed, env=env)["options"] == {"extra_args": arguments}
    stored = secret.decrypt_mapping(Deployment.objects.get().encrypted_env)
    assert stored == {"A": "b c", "D": "e f", "G": "1", "H": "2", "J": '{"k":1}'}


def test_a_named_option_cannot_carry_a_flag_or_name_a_file(api):
    for name, bad in (
        ("draft_model", "--trust-remote-code"),
        ("lora_adapters", {"a": "--config"}),
        ("lora_adapters", {"--config": "org/a"}),
        ("lora_adapters", "a=org/a\na=org/b"),
        ("chat_template", "/etc/passwd"),
        ("build", "../vllm"),
        ("extra_args", ["--port=1"]),
        ("extra_args", "org/other"),
        ("extra_args", [["--nested"]]),
        ("env", {"CUDA_VISIBLE_DEVICES": TOKEN}),
        ("env", {f"A={TOKEN}": "b"}),
        ("env", f"A='{TOKEN}"),
        ("env", TOKEN),
    ):
        body = {"name": "d", "model": "m", "runtime": "vllm", "options": {name: bad}}
        reply = api.call("POST", "deployments", body)
        assert (reply.status, list(reply.body["options"])) == (400, [name]), bad
        assert TOKEN not in str(reply)
