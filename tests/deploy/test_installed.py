"""ACE Fleet as users install it: from a wheel, a git URL, and the containers' own lines."""

import re
import shlex
import sys
from contextlib import ExitStack, suppress
from urllib.request import urlopen

import openai
import pytest

from ace_fleet.launch.redis_server import find_redis_server
from benchmarks.rig.process import Process, free_port
from benchmarks.rig.running_fleet import RunningFleet, clean_environment
from benchmarks.rig.servers import Postgres, postgres_program
from benchmarks.rig.tiny_model import save_tiny_model
from tests.ace_fleet.chat import Conversation
from tests.ace_fleet.command import ace_fleet, doctor, rest
from tests.browser import signed_in
from tests.deploy.containers import SECRETS, install_lines, services
from tests.deploy.installs import Venv, copy_build_context
from tests.deploy.tools import passes, run
from tests.mock_engine import MockEngine
from tests.parts import wait_for

HEAVY = re.compile("torch$|triton|nvidia(?!.ml.py)|cuda")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return copy_build_context(tmp_path_factory.mktemp("context") / "src")


@pytest.fixture(scope="module")
def plain(source, tmp_path_factory):
    """The images of control and the gateway: the declared dependencies, and no extra."""
    venv = Venv(tmp_path_factory.mktemp("plain"))
    venv.build("base", source)
    return venv


@pytest.fixture
def venv(tmp_path):
    return Venv(tmp_path / "venv")


def assert_serves_static_files(fleet):
    with urlopen(fleet.url) as reply:
        [sheet, *_] = re.findall(r'href="(/static/[^"]+\.css)"', reply.read().decode())
    with urlopen(fleet.url + sheet) as reply:
        assert reply.headers.get_content_type() == "text/css"


def advised_install(venv, folder):
    said = ace_fleet("up", f"--data-dir={folder}", executable=venv.ace_fleet, status=1)
    assert "--no-engine" in said
    return shlex.split(re.search("run `(.+?)`", said)[1])[-1]


def test_a_wheel_serves_its_pages_and_routes_to_an_outside_engine(source, venv, tmp_path):
    passes(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source)
    [wheel] = tmp_path.glob("*.whl")
    venv.pip("install", wheel)
    assert list(venv.site.glob("ace_kernels/cpu/native/*.cpp"))
    assert advised_install(venv, tmp_path) == f"ace-fleet[engine] @ {wheel.as_uri()}"
    with (
        RunningFleet(tmp_path, "--no-engine", executable=venv.ace_fleet) as fleet,
        MockEngine().in_thread() as engine,
    ):
        assert_serves_static_files(fleet)
        rule = {"destination": "mine", "endpoint": engine.url, "model_alias": "default"}
        fleet.admin("routing_rules", rule)
        chat = Conversation(fleet.url, fleet.new_key("wheel"), "Be brief.").say("Hello.")
        assert chat.reply == engine.reply

        with signed_in(fleet.url, fleet.printed("Admin password")) as page:
            page.goto("/cache/")
            address = page.get_by_text(engine.url.removeprefix("http://"))
            address.filter(visible=True).first.wait_for()


@pytest.mark.slow
def test_a_git_url_serves_its_pages(source, venv, tmp_path):
    repository = tmp_path / "ace-fleet.git"
    git = ["git", f"--git-dir={repository}", "-c", "user.name=Test", "-c", "user.email=a@b.test"]
    passes("git", "init", "--bare", repository)
    passes(*git, f"--work-tree={source}", "add", "--all")
    passes(*git, f"--work-tree={source}", "commit", "--no-gpg-sign", "--message=All")
    venv.pip("install", url := f"git+{repository.as_uri()}")
    assert advised_install(venv, tmp_path).startswith(f"ace-fleet[engine] @ {url}@")
    with RunningFleet(tmp_path, "--no-engine", executable=venv.ace_fleet) as fleet:
        assert_serves_static_files(fleet)


def test_the_gateways_image_has_neither_torch_nor_cuda(plain):
    assert install_lines("gateway") == install_lines("control") == []
    assert not list(filter(HEAVY.match, plain.packages()))


def test_the_compose_files_services_turn_healthy_and_serve_a_model(source, plain, tmp_path):
    """Each runs its own command and health check, with loopback in place of Docker's network."""
    venv = Venv(tmp_path / "venv", "engine")
    venv.build("worker", source)
    images = {"control": plain, "gateway": plain, "worker": venv}
    model = str(save_tiny_model(tmp_path / "model"))
    composed = services(SECRETS | {"ACE_ADMIN_TOKEN": "the admin's token"})
    ports = {name: str(free_port()) for name in ("redis", "control", "gateway", "other", "worker")}

    def start(name, command, health_check, environment):
        environment = clean_environment() | environment
        process = running.enter_context(Process(name, command, tmp_path, env=environment))
        process.wait_until(lambda: run(*health_check, env=environment).returncode == 0)

    def start_role(name, port):
        service = composed[name]
        image, own_port = images[service["build"]["target"]], service["command"][-1]
        local = {"0.0.0.0": "127.0.0.1", own_port: port}
        _, _, *check = (word.replace(own_port, port) for word in service["healthcheck"]["test"])
        environment = {
            key: (text or "")
            .replace("redis:6379", f"127.0.0.1:{ports['redis']}")
            .replace("gateway:8000", f"127.0.0.1:{ports['gateway']}")
            .replace("postgres://ace:for-postgres@postgres/ace", postgres.url)
            for key, text in service["environment"].items()
        } | {"ACE_DATA_DIR": str(tmp_path / name)}
        command = [image.ace_fleet, *(local.get(word, word) for word in service["command"])]
        start(f"{name}-{port}", command, [image.python, *check], environment)
        return environment

    def chat(port):
        with suppress(openai.APIError):
            return Conversation(f"http://127.0.0.1:{port}", key, "Be brief.").say("Hello.", 2)

    with Postgres() as postgres, ExitStack() as running:
        _, program, *flags = composed["postgres"]["healthcheck"]["test"]
        passes(postgres_program(program), *flags, f"--port={postgres.port}")
        redis, server = composed["redis"], find_redis_server()
        client = server.with_name(server.name.replace("server", "cli"))
        flags = [word.replace("0.0.0.0", "127.0.0.1") for word in redis["command"][1:]]
        check = [client, "-p", ports["redis"], *redis["healthcheck"]["test"][2:]]
        start("redis", [server, *flags, "--port", ports["redis"]], check, redis["environment"])

        environment = start_role("control", ports["control"])
        for name, replica in (("worker", "worker"), ("gateway", "gateway"), ("gateway", "other")):
            start_role(name, ports[replica])
        admin = rest(f"http://127.0.0.1:{ports['control']}", "the admin's token")
        key = admin("dev_keys", name="composed")["key"]
        admin("deployments", name="small", model=model, options={"kv_tokens": 512})
        admin("routing_rules", model_alias="default", destination="small")
        wait_for(lambda: chat(ports["gateway"]), seconds=240)
        assert wait_for(lambda: chat(ports["other"])).cached > 0
        found = doctor("--role=control", executable=plain.ace_fleet, **environment)
        assert found.keys() <= {"memory"}
