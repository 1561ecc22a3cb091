"""The dashboard, the alert rules and the manual, against what a running fleet exposes."""

import json
import re
import shutil
from collections import defaultdict
from urllib.request import Request, urlopen

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.ace_fleet.chat import Conversation
from tests.deploy.tools import ROOT, passes, tool
from tests.parts import wait_for

PROMETHEUS = ROOT / "deploy/prometheus"
[GROUP] = yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"]
PANELS = json.loads((ROOT / "deploy/grafana/ace-fleet.json").read_text())["panels"]
QUERIES = [
    *(rule["expr"] for rule in GROUP["rules"]),
    *(each["expr"] for panel in PANELS for each in panel.get("targets", ())),
]


@pytest.fixture(scope="module")
def families(fleet):
    def scrape():
        request = Request(f"{fleet.url}/metrics", None, {"Authorization": f"Bearer {fleet.token}"})
        with urlopen(request) as reply:
            found = list(text_string_to_metric_families(reply.read().decode()))
        samples = (sample for family in found for sample in family.samples)
        generated = (s.value for s in samples if s.name == "ace_engine_generated_tokens_total")
        return any(generated) and found

    Conversation(fleet.url, fleet.new_key("metrics"), "Be brief.").say("Hello.", 2)
    return wait_for(scrape)


def test_each_query_names_real_metrics_labels_and_states(families):
    series = defaultdict(lambda: defaultdict(set))
    for sample in (sample for family in families for sample in family.samples):
        for label, value in {**sample.labels, "instance": "", "job": "ace-fleet"}.items():
            series[sample.name][label].add(value)
    for query in QUERIES:
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        for name, selector in re.findall(r"\b(ace_\w+)(\{.*?\})?", query):
            assert grouped <= series[name].keys() != set(), query
            for label, wanted in re.findall(r'(\w+)=~?"(.*?)"', selector):
                assert label in series[name], query
                if re.fullmatch(r"[a-z|]+", wanted):
                    assert set(wanted.split("|")) <= series[name][label], query


def test_the_manual_lists_every_metric_and_alert(families):
    manual = (ROOT / "docs/user/monitoring.md").read_text()
    names = (each.name + "_total" * (each.type == "counter") for each in families)
    ours = {name for name in names if name.startswith("ace_")}
    assert set(re.findall(r"`(ace_\w+[a-z])`", manual)) == ours
    assert set(re.findall(r"`(Ace\w+)`", manual)) == {rule["alert"] for rule in GROUP["rules"]}


def test_promtool_accepts_the_configuration_and_each_query(tmp_path):
    folder = shutil.copytree(PROMETHEUS, tmp_path / "prometheus")
    (folder / "ace-fleet.token").write_text("a token")
    passes(*tool("promtool"), "check", "config", folder / "prometheus.yml")
    rules = [
        {"record": f"query:{number}", "expr": query.replace("$__rate_interval", "1m")}
        for number, query in enumerate(QUERIES)
    ]
    (folder / "all.yml").write_text(yaml.dump({"groups": [{"name": "all", "rules": rules}]}))
    passes(*tool("promtool"), "check", "rules", folder / "all.yml")
