"""Deployments: placing their replicas, their status, and commands to their engines."""

from unittest import mock

import pytest
from celery import Celery
from django.db import connection
from django.shortcuts import render
from django.test.utils import CaptureQueriesContext

from bus.catalog import EngineOptions, ProgramOptions, log_name
from bus.presence import EngineLog, WorkerHeartbeat
from bus.runtimes import RUNTIMES
from bus.secret import credential_digest
from bus.tasks import celery_settings
from bus.topics import LOGS, RESTART_ENGINES_TASK, WORKERS, worker_queue
from fleet.deployments.options import options_of
from fleet.deployments.placement import AbsenceTimer, choose_workers
from fleet.models import Deployment
from fleet.serializers.options import OptionsSerializer
from tests.fleet.control import OUTSIDE, TOKEN, announce, bus, catalog, flushes, worker_runs
from tests.parts import wait_for


def workers():
    return [placement.worker for placement in catalog().placements]


def test_replicas_spread_and_then_stay_where_they_are(api):
    worker_runs("b")
    worker_runs("c")
    path = f"deployments/{api.create('deployments', name='d', model='m', replicas=2)['id']}"
    assert workers() == ["b", "c"]
    worker_runs("a")
    api.patch(path, replicas=3)
    assert workers() == ["b", "c", "a"]
    api.patch(path, replicas=2, worker="c")
    assert workers() == ["c", "c"]


def beat(name, gpus=0, runtimes=("ace",)):
    devices = tuple(f"cuda:{number}" for number in range(gpus)) or ("cpu",)
    return WorkerHeartbeat(name=name, host="h", devices=devices, runtimes=runtimes)


def test_replicas_take_free_gpus_first_and_then_the_emptiest_worker():
    live = [beat("cpu"), beat("one", gpus=1), beat("three", gpus=3)]
    chosen = choose_workers(Deployment(replicas=4), live, [Deployment(placed_on=["three"])])
    assert chosen == ["one", "three", "three", "cpu"]


def test_a_replica_of_several_gpus_goes_where_that_many_are_free():
    live = [beat(name, gpus, ["vllm"]) for name, gpus in (("one", 1), ("three", 3), ("four", 4))]
    deployment = Deployment(replicas=2, runtime="vllm", options={"gpus": 2})
    assert choose_workers(deployment, live) == ["four", "three"]
    assert choose_workers(deployment, live, [Deployment(placed_on=["three", "three"])]) == [
        "four",
        "four",
    ]
    assert choose_workers(deployment, live[:1]) == []
    assert choose_workers(
        Deployment(), [beat("a"), beat("b")], [Deployment(placed_on=["a", "a", "b"])]
    ) == ["b"]


def test_a_replica_moves_only_from_a_worker_that_is_lost_or_lacks_its_runtime():
    deployment = Deployment(replicas=3, runtime="vllm", placed_on=["away", "lost", "plain"])
    live = [beat("plain"), beat("able", runtimes=("vllm",))]
    assert choose_workers(deployment, live, (), {"lost"}) == ["away", "able", "able"]
    assert choose_workers(deployment, live[:1], (), {"lost"}) == deployment.placed_on


def test_a_worker_is_lost_only_after_one_long_absence():
    absences = AbsenceTimer()
    seen = [
        absences.lost(absent, at) for absent, at in (("w", 0), ("", 100), ("w", 200), ("w", 330))
    ]
    assert seen == [set(), set(), set(), {"w"}]


def test_a_runtime_waits_for_a_worker_that_allows_it_and_sets_the_dialect(api, background):
    worker_runs("plain")
    options = {"max_model_len": 4096, "tool_parser": "hermes"}
    made = api.create("deployments", name="d", model="org/m", runtime="vllm", options=options)
    assert "--runtime vllm" in made["engines"][0]["detail"]
    announce(WORKERS, beat("able", runtimes=("vllm",)))
    wait_for(lambda: workers() == ["able"])
    assert catalog().placements[0].program_options == ProgramOptions(**options)
    assert catalog().destinations[0].engine == "vllm"
    assert api.call("POST", "cache/flush", {"destination": "d"}).status == 400
    refused = api.call("PATCH", f"deployments/{made['id']}", {"runtime": "llamacpp"})
    assert refused.body["options"].keys() == options.keys()


def test_no_text_can_become_a_flag(api):
    for field, bad in (
        ("model", "--trust-remote-code"),
        ("model", "org/m --api-key x"),
        ("runtime", "/bin/sh"),
        ("options", {"trust_remote_code": True}),
        ("options", {"tool_parser": "--config"}),
        ("options", {"kv_tokens": "1; id"}),
        ("options", {"memory_fraction": "nan"}),
    ):
        body = {"name": "d", "model": "org/m", "runtime": "vllm", field: bad}
        reply = api.call("POST", "deployments", body)
        assert (reply.status, list(reply.body)) == (400, [field]), bad


def test_every_option_of_a_runtime_can_be_set_over_rest_and_in_the_form(console):
    options = {name for runtime in RUNTIMES for name in options_of(runtime)}
    assert OptionsSerializer().fields.keys() == options
    form = console.get("/deployments/new/").text
    assert [name for name in options if f'name="{name}"' not in form] == []


@pytest.mark.parametrize("ending", ["deleted", "stopped", "moved"])
def test_a_drain_ends_with_its_engine(api, background, ending):
    worker_runs("w", "d", state="ready", url=OUTSIDE)
    path = f"deployments/{api.create('deployments', name='d', model='m')['id']}"
    api.patch(f"endpoints/{api.list('endpoints')[0]['id']}", draining=True)
    worker_runs("w", "d", state="starting")
    api.patch(path, replicas=2)
    assert catalog().draining == (OUTSIDE,)  # a restart is not its end
    if ending == "moved":
        worker_runs("w", "d", state="ready", url="http://127.0.0.1:9002")
    elif ending == "stopped":
        api.patch(path, replicas=0)
    else:
        api.call("DELETE", path)
    wait_for(lambda: catalog().draining == ())


def test_each_replica_has_its_own_log(api):
    path = f"deployments/{api.create('deployments', name='d', model='m', replicas=2)['id']}/logs"
    name = log_name("d-1", Deployment.objects.get().uid)
    bus(lambda link: link.set_value(LOGS, name, EngineLog(("one", "two"))))
    assert api.get(path) == {"engine": "d-0", "lines": []}
    assert api.get(f"{path}?replica=1") == {"engine": "d-1", "lines": ["one", "two"]}
    assert "replica" in api.call("GET", f"{path}?replica=x").body


def test_a_new_deployment_does_not_show_the_log_of_a_deleted_one(api):
    def deploy():
        return f"deployments/{api.create('deployments', name='d', model='m', worker='w')['id']}"

    worker_runs("w")
    first = deploy()
    (placement,) = wait_for(lambda: catalog().placements)
    bus(lambda link: link.set_value(LOGS, placement.log_name, EngineLog(("old",))))
    assert api.get(f"{first}/logs")["lines"] == ["old"]
    api.call("DELETE", first)
    assert api.get(f"{deploy()}/logs")["lines"] == []


def test_pages_take_a_fixed_number_of_queries(console, api):
    def queries():
        with CaptureQueriesContext(connection) as captured:
            for path in ("/deployments/", "/workers/", "/settings/fleet/", "/playground/"):
                assert console.get(path).status_code == 200
        return len(captured)

    counts = []
    for name in "abc":
        worker_runs(name, name, state="ready", url=f"http://127.0.0.1:{ord(name)}")
        console.post("/deployments/new/", {"name": name, "model": "m", "model_alias": name})
        api.create("dev_keys", name=name)
        counts.append(queries())
    assert len(catalog().rules) == 3
    assert len(set(counts)) == 1


def test_a_deployment_waits_for_a_worker_and_follows_its_engine(api, background):
    made = api.create("deployments", name="d", model="m", options={"kv_tokens": 64})
    assert (made["status"], workers()) == ("pending", [])
    worker_runs("late")
    wait_for(workers)
    assert catalog().placements[0].options.kv_tokens == 64
    worker_runs("late", "d", state="failed", detail="No such model.")
    failed = api.get(f"deployments/{made['id']}")
    assert (failed["status"], failed["engines"][0]["detail"]) == ("failed", "No such model.")
    worker_runs("late", "d", state="ready", url=OUTSIDE)
    assert api.list("deployments")[0]["status"] == "ready"
    assert [(e["destination"], e["url"]) for e in api.list("endpoints")] == [("d", OUTSIDE)]
    assert api.list("workers")[0]["engines"][0]["deployment"] == "d"
    assert api.patch(f"deployments/{made['id']}", replicas=0)["status"] == "stopping"
    worker_runs("late")
    assert api.list("deployments")[0]["status"] == "stopped"


def test_its_destination_comes_and_goes_with_it(api):
    made = api.create("deployments", name="d", model="m")
    path = f"destinations/{api.list('destinations')[0]['id']}"
    assert catalog().destinations[0].hosted
    assert api.call("DELETE", path).status == 409
    assert api.call("PATCH", path, {"endpoints": [OUTSIDE]}).status == 400
    assert api.call("DELETE", f"deployments/{made['id']}").status == 204
    assert catalog().destinations == ()


def test_restart_sends_a_task_to_its_worker(api, redis_url, secret, monkeypatch):
    app = Celery(set_as_current=False)
    app.conf.update(celery_settings(redis_url, secret))
    monkeypatch.setattr("celery._state.default_app", app)
    worker_runs("w")
    made = api.create("deployments", name="d", model="m")
    assert api.call("POST", f"deployments/{made['id']}/restart") == (202, {"workers": ["w"]})
    with app.connection_for_read() as broker:
        queue = broker.SimpleQueue(worker_queue("w"), no_ack=True, accept=app.conf.accept_content)
        task = queue.get(timeout=30).payload
    assert (task["task"], task["args"]) == (RESTART_ENGINES_TASK, ["d", []])


def test_flush_reaches_the_engines(api):
    api.create("deployments", name="d", model="m")
    assert api.call("POST", "cache/flush").status == 200
    assert api.call("POST", "cache/flush", {"destination": "d"}).status == 200
    assert flushes() == [(None, None), ("d", None)]


def test_engine_options_reach_the_catalog_from_rest_and_survive_the_form(api, console):
    options = {
        "kv_fraction": 0.3,
        "host_kv_tokens": 4096,
        "disk_kv_tokens": 8192,
        "pinned_share": 0.7,
        "protected_share": 0,
        "eviction": "lru",
        "speculation": False,
    }
    made = api.create("deployments", name="d", model="m", worker="w", options=options)
    assert catalog().placements[0].options == EngineOptions(**options)
    path = f"/deployments/{made['id']}/"
    shown = {each.input.name: each.text for each in editor_fields(console, path)}
    assert console.post(path, shown).status_code == 302
    assert api.list("deployments")[0]["options"] == options
    assert "eviction: lru" in console.get(f"/deployments/{made['id']}/engines/").text
    api.patch(f"deployments/{made['id']}", options={"host_kv_tokens": None, "pinned_share": None})
    assert catalog().placements[0].options == EngineOptions()


def editor_fields(console, path):
    with mock.patch("fleet.pages.editor.form_page.render", wraps=render) as rendering:
        console.get(path)
    return rendering.call_args.args[2]["fields"]


def test_a_bad_option_is_refused_by_name(api):
    for runtime, name, bad in (
        ("ace", "pinned_share", 1),
        ("ace", "host_kv_tokens", -1),
        ("ace", "eviction", "belady"),
        ("ace", "prefill_replicas", 2),
        ("vllm", "quantization", "int8"),
        ("vllm", "pipeline_parallel", 2),
        ("ace", "task", "embed"),
        ("llamacpp", "lora_adapters", {"a": "org/a"}),
        ("vllm", "prefill_replicas", 1),
    ):
        body = {"name": "d", "model": "m", "replicas": 2, "runtime": runtime}
        reply = api.call("POST", "deployments", body | {"options": {name: bad}})
        assert (reply.status, list(reply.body["options"])) == (400, [name])


def test_prefill_replicas_give_roles_and_always_leave_one_to_decode(api):
    options = {"prefill_replicas": 1}
    made = api.create("deployments", name="d", model="m", worker="w", replicas=3, options=options)
    roles = ["prefill", "decode", "decode"]
    assert [each.role for each in catalog().placements] == roles
    assert [each["role"] for each in made["engines"]] == roles
    path = f"deployments/{made['id']}"
    assert "at least 2" in api.call("PATCH", path, {"replicas": 1}).body["replicas"][0]
    assert api.patch(path, replicas=0)["status"] == "stopped"


def test_the_catalog_knows_each_token_by_its_digest(api, background):
    made = api.create("api_tokens", name="prometheus")
    both = (credential_digest(TOKEN), credential_digest(made["token"]))
    wait_for(lambda: catalog() and catalog().token_digests == both)
    api.call("DELETE", f"api_tokens/{made['id']}")
    wait_for(lambda: catalog().token_digests == both[:1])
