"""`control`, `gateway` and `worker` as commands of their own, joined only by Redis."""

import json
import subprocess
from contextlib import ExitStack, suppress
from urllib.request import Request, urlopen

import openai
import pytest

from benchmarks.rig.process import free_port
from benchmarks.rig.running_fleet import ACE_FLEET, clean_environment
from tests.ace_fleet.chat import Conversation
from tests.parts import MODEL, SECRET_KEY, wait_for


@pytest.mark.slow
def test_a_model_deployed_over_rest_is_served(redis_url, tmp_path):
    environment = clean_environment() | {
        "REDIS_URL": redis_url,
        "ACE_SECRET_KEY": SECRET_KEY,
        "DATABASE_URL": f"sqlite:///{tmp_path}/control.sqlite3",
        "ACE_ADMIN_TOKEN": "an admin token",
    }
    control, gateway = free_port(), free_port()

    def post(path, **body):
        url = f"http://127.0.0.1:{control}/api/v1/{path}"
        request = Request(
            url, json.dumps(body).encode(), {"Authorization": "Bearer an admin token"}
        )
        with suppress(OSError), urlopen(request) as reply:
            return json.load(reply)

    def answer():
        with suppress(openai.APIError):
            return Conversation(f"http://127.0.0.1:{gateway}", key, "Be brief.").say("Hello.")

    with ExitStack() as running:
        for role in (
            ["control", f"--port={control}"],
            ["gateway", f"--port={gateway}"],
            ["worker"],
        ):
            process = subprocess.Popen([ACE_FLEET, *role], env=environment)
            running.enter_context(process)
            running.callback(process.terminate)
        key = wait_for(lambda: post("dev_keys", name="apart"), seconds=90)["key"]
        assert post("deployments", name="small", model=MODEL, options={"kv_tokens": 512})
        assert post("routing_rules", model_alias="default", destination="small")
        assert wait_for(answer, seconds=120).say("Again.").cached > 0


@pytest.mark.parametrize("role", ["control", "gateway", "worker"])
def test_a_role_names_the_variable_that_it_lacks(role):
    done = subprocess.run(
        [ACE_FLEET, role], env=clean_environment(), capture_output=True, text=True
    )
    assert done.returncode == 1
    assert done.stderr.startswith("Error: Set REDIS_URL")
