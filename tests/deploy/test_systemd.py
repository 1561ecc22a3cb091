import re
import shlex

import pytest

from ace_fleet.cli import main
from benchmarks.rig.running_fleet import ACE_FLEET
from tests.deploy.tools import ROOT, passes, tool
from workers.process.context import LONGEST_GRACE_SECONDS


@pytest.fixture(params=["control", "gateway", "worker"])
def unit(request, tmp_path):
    name = f"ace-fleet-{request.param}.service"
    text = (ROOT / "deploy/systemd" / name).read_text()
    (tmp_path / name).write_text(text.replace("/opt/ace-fleet/bin/ace-fleet", str(ACE_FLEET)))
    return tmp_path / name


def test_systemd_accepts_a_unit_and_rates_it_confined(unit):
    analyze = tool("systemd-analyze")
    assert unit.name not in passes(*analyze, "verify", unit)
    passes(*analyze, "security", "--offline=true", "--threshold=30", unit)  # exposure, of 100


def test_a_unit_gives_real_flags_and_time_to_stop(unit):
    settings = dict(re.findall(r"^(\w+)=(.*)$", unit.read_text(), re.MULTILINE))
    _, role, *flags = shlex.split(settings["ExecStart"])
    assert main.commands[role].make_context(role, flags).params["host"] == "0.0.0.0"
    assert int(settings["TimeoutStopSec"]) > LONGEST_GRACE_SECONDS
