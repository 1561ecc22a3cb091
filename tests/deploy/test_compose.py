import json

import pytest

from benchmarks.rig.running_fleet import clean_environment
from tests.deploy.containers import SECRETS, services, stage
from tests.deploy.tools import ROOT, run, tool


def config(variables, *flags):
    compose = [*tool("docker compose", "docker-compose"), "--env-file=/dev/null", *flags]
    environment = {k: v for k, v in clean_environment().items() if k not in SECRETS} | variables
    return run(*compose, "config", "--format=json", cwd=ROOT, env=environment)


def test_compose_accepts_the_file_and_adds_the_gpu_only_when_asked():
    usual = json.loads(config(SECRETS).stdout)["services"]
    assert usual.keys() == {"postgres", "redis", "control", "gateway", "worker"}
    assert usual["gateway"]["deploy"]["replicas"] == 2
    gpu = json.loads(config(SECRETS, "--profile=gpu").stdout)["services"]["worker-gpu"]
    assert gpu["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert gpu["command"] == usual["worker"]["command"]


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(missing):
    refused = config({name: value for name, value in SECRETS.items() if name != missing})
    assert refused.returncode
    assert missing in refused.stderr


def test_no_service_runs_as_root_or_lacks_a_health_check():
    for service in services(SECRETS).values():
        user = service.get("user") or dict(stage(service["build"]["target"]))["USER"]
        assert user not in ("root", "0")
        assert service["healthcheck"]["test"]
