"""Runs the README's examples. The tests' own `up` stands in for the one that it starts."""

import re
import shlex
import sys

import pytest

from ace_fleet.cli import main
from benchmarks.rig.running_fleet import ACE_FLEET, clean_environment
from tests.deploy.tools import ROOT, passes

BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)
SCRIPTS = [code for language, code in BLOCKS if language == "python"]
COMMANDS = [
    line.removeprefix(".venv/bin/").split("  #")[0].strip()
    for language, code in BLOCKS
    if language == "sh"
    for line in code.replace("\\\n", "").splitlines()
    if shlex.split(line, comments=True)
]


@pytest.fixture(scope="module")
def key(fleet):
    return fleet.new_key("readme")


def filled_in(example, fleet, key):
    return example.replace("http://127.0.0.1:8000", fleet.url).replace("sk-ace-…", key)


def test_no_example_is_in_a_language_that_is_not_run():
    assert {"python", "sh"} <= {language for language, _ in BLOCKS} <= {"python", "sh", "text"}


@pytest.mark.parametrize("script", SCRIPTS, ids=range(len(SCRIPTS)))
def test_a_script_shows_reuse(script, fleet, key, tmp_path):
    printed = passes(sys.executable, "-c", filled_in(script, fleet, key), cwd=tmp_path)
    assert re.match(r"\D*[1-9]", printed.splitlines()[-1])


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_works(command, fleet, key, tmp_path):
    def shell(line):
        variables = {"ACE_KEY": key, "ACE_ADMIN_TOKEN": fleet.token}
        environment = clean_environment() | variables
        environment["PATH"] = f"{ACE_FLEET.parent}:{environment['PATH']}"
        return passes("sh", "-c", filled_in(line, fleet, key), cwd=tmp_path, env=environment)

    match shlex.split(command):
        case ["make", *words]:  # CI itself is a run of the install and the tests
            planned = passes("make", "-n", "ARGS=", *words, cwd=ROOT)  # not those of `make test`
            for flags in re.findall(r"ace-fleet up(.*)", planned):
                main.commands["up"].make_context("up", shlex.split(flags))
        case ["ace-fleet", "up", *flags]:
            main.commands["up"].make_context("up", flags)
        case ["ace-fleet", "bench", *_]:
            shell(f"{command} --url={fleet.url} --conversations=1 --max-tokens=2")
        case ["curl", *_]:
            shell(f"{command} --fail-with-body")
        case _:
            pytest.fail("Teach this test to run the README's new command.")
