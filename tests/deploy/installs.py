"""Virtual environments outside the checkout."""

import shutil
import sys
import tomllib
from importlib.metadata import distribution, distributions

from packaging.requirements import Requirement

from tests.deploy.containers import install_lines
from tests.deploy.tools import ROOT, passes


def copy_build_context(folder):
    ignored = (ROOT / ".dockerignore").read_text().split()
    at_the_top = shutil.ignore_patterns(*ignored)

    def ignore(parent, names):
        return at_the_top(parent, names) if parent == str(ROOT) else {"__pycache__"}

    return shutil.copytree(ROOT, folder, ignore=ignore)


def declared_packages(*extras):
    """What pyproject.toml asks for, and all that those need, as installed here."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = (line for extra in extras for line in project["optional-dependencies"][extra])
    waiting = {(line, "") for line in (*project["dependencies"], *optional)}
    seen, found = set(), {}
    while waiting := waiting - seen:
        line, extra = entry = waiting.pop()
        seen.add(entry)
        wanted = Requirement(line)
        if not wanted.marker or wanted.marker.evaluate({"extra": extra}):
            found[wanted.name] = package = distribution(wanted.name)
            waiting |= {
                (need, each) for need in package.requires or () for each in ("", *wanted.extras)
            }
    return found.values()


class Venv:
    """Has only the declared packages, so an import of any other fails as it would for a user."""

    def __init__(self, folder, *extras):
        passes(sys.executable, "-m", "venv", "--without-pip", folder)
        self.python, self.ace_fleet = folder / "bin/python", folder / "bin/ace-fleet"
        [self.site] = folder.glob("lib/*/site-packages")
        for package in declared_packages(*extras):
            self._link(package)

    def pip(self, *words):
        passes(sys.executable, "-m", "pip", "--python", self.python, *words, "--no-compile")

    def build(self, stage, source):
        for words in install_lines(stage):
            self.pip(*(word.replace("/src", str(source)) for word in words))

    def packages(self):
        return {each.name.lower(): each for each in distributions(path=[str(self.site)])}

    def _link(self, package):
        """Spares pip the download, and Python the compiling."""
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (self.site / top).exists():
                (self.site / top).symlink_to(package.locate_file(top))
