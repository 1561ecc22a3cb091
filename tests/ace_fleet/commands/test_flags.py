import re

import pytest
from click.testing import CliRunner

from ace_fleet.cli import main
from bus.catalog import EngineOptions
from tests.deploy.tools import ROOT

PACKAGES = ("ace_fleet", "bus", "fleet", "gateway", "kernels", "workers")


def parsed(command, *flags):
    return main.commands[command].make_context(command, list(flags)).params


def test_ups_defaults_are_the_engines_own_and_counts_are_read_as_people_write_them():
    flags = parsed("up", "--kv-tokens=32k", "--host-kv-tokens= 100,000 ", "--disk-kv-tokens=1.5M")
    options = {name: flags[name] for name in flags.keys() & set(EngineOptions.__struct_fields__)}
    sizes = {"kv_tokens": 32_000, "host_kv_tokens": 100_000, "disk_kv_tokens": 1_500_000}
    assert EngineOptions(**options) == EngineOptions(**sizes)


@pytest.mark.parametrize(
    "line",
    [
        "up --kv-tokens=63",
        "up --disk-kv-tokens=-1",
        "up --pinned-share=nan",
        "up --prefill-engines=1",
        "worker --advertise=0.0.0.0",
        "worker --advertise=http://gpu-1:8000",
    ],
)
def test_a_bad_flag_is_named(line):
    command, flag = line.split()
    refusal = CliRunner().invoke(main.commands[command], [flag])
    assert refusal.exit_code == 2
    assert flag.split("=")[0] in refusal.output


def test_the_manual_has_every_flag_and_variable():
    manual = (ROOT / "docs/user/operations.md").read_text()
    elsewhere = {"export", "apply", "simulate", "bench"}
    commands = (command for name, command in main.commands.items() if name not in elsewhere)
    flags = {flag for each in commands for param in each.params for flag in param.opts}
    source = "".join(p.read_text() for name in PACKAGES for p in (ROOT / name).rglob("*.py"))
    wanted = {flag for flag in flags if flag[0] == "-"} | set(re.findall(r'"(ACE_\w+)"', source))
    assert wanted - set(re.findall(r"[\w-]+", manual)) == set()


def test_a_bad_redis_url_does_not_show_its_password():
    environment = {"REDIS_URL": "redis://:s3cret/x@127.0.0.1:6379/0"}
    refusal = CliRunner().invoke(main.commands["gateway"], env=environment)
    assert "REDIS_URL is not valid" in refusal.output
    assert "s3cret" not in refusal.output
