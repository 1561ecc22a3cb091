"""The wheel, installed elsewhere with its declared dependencies and no extra."""

import re
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import pytest

from benchmarks.running_fleet import RunningFleet
from tests.ace_fleet.chat import Conversation
from tests.browser import signed_in
from tests.mock_engine import MockEngine

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    python = folder / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", folder, ROOT], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    [wheel] = folder.glob("*.whl")
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "--constraint", ROOT / "constraints.txt", wheel], check=True)
    return python.with_name("ace-fleet")


def test_it_serves_its_pages_and_routes_to_an_outside_engine(installed, tmp_path):
    with (
        RunningFleet(tmp_path, "--no-engine", executable=installed) as fleet,
        MockEngine().in_thread() as engine,
    ):
        with urlopen(fleet.url) as reply:
            [sheet, *_] = re.findall(r'href="(/static/[^"]+\.css)"', reply.read().decode())
        with urlopen(fleet.url + sheet) as reply:
            assert reply.headers.get_content_type() == "text/css"

        rule = {"destination": "mine", "endpoint": engine.url, "model_alias": "default"}
        fleet.admin("routing_rules", rule)
        chat = Conversation(fleet.url, fleet.new_key("wheel"), "Be brief.").say("Hello.")
        assert chat.reply == engine.reply

        with signed_in(fleet.url, fleet.printed("Admin password")) as page:
            page.goto("/cache/")
            page.get_by_text(engine.url.removeprefix("http://")).filter(
                visible=True
            ).first.wait_for()


def test_it_carries_the_kernel_sources(installed):
    assert list(installed.parents[1].glob("lib/*/site-packages/kernels/cpu/native/*.cpp"))


def test_without_the_extra_up_says_what_to_install(installed, tmp_path):
    fleet = RunningFleet(tmp_path, executable=installed)
    assert fleet.process.wait(60) == 1
    assert "`engine` extra" in fleet.output
