"""Reads the Dockerfile and docker-compose.yml, so that tests run what those files say."""

import re
import shlex

import yaml

from tests.deploy.tools import ROOT

SECRETS = {
    "ACE_SECRET_KEY": "a secret for the compose file's test",
    "POSTGRES_PASSWORD": "for-postgres",
    "REDIS_PASSWORD": "for-redis",
}


def stage(name):
    """A stage's own instructions, each as its keyword and the rest."""
    stages = re.split(r"^FROM \S+ AS ", (ROOT / "Dockerfile").read_text(), flags=re.MULTILINE)
    [text] = [each for each in stages if each.startswith(f"{name}\n")]
    return re.findall(r"^([A-Z]+) (.+)$", text, re.MULTILINE)


def install_lines(name):
    """What the stage gives to pip."""
    lines = (shlex.split(rest) for keyword, rest in stage(name) if keyword == "RUN")
    return [words[1:] for words in lines if words[0] == "pip"]


def services(variables):
    def value(found):
        return variables.get(found[1], found[2]) if found[2] is not None else variables[found[1]]

    text = (ROOT / "docker-compose.yml").read_text()
    return yaml.safe_load(re.sub(r"\$\{(\w+)(?::-(.*?)|:\?.*?)?\}", value, text))["services"]
