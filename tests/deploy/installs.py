"""Virtual environments outside the checkout."""

import shutil
import sys
from importlib.metadata import distributions

from tests.deploy.containers import install_lines
from tests.deploy.tools import ROOT, passes


def copy_build_context(folder):
    ignored = (ROOT / ".dockerignore").read_text().split()
    at_the_top = shutil.ignore_patterns(*ignored)

    def ignore(parent, names):
        return at_the_top(parent, names) if parent == str(ROOT) else {"__pycache__"}

    return shutil.copytree(ROOT, folder, ignore=ignore)


class Venv:
    def __init__(self, folder):
        passes(sys.executable, "-m", "venv", "--without-pip", folder)
        self.python, self.ace_fleet = folder / "bin/python", folder / "bin/ace-fleet"
        [self.site] = folder.glob("lib/*/site-packages")

    def pip(self, *words):
        passes(sys.executable, "-m", "pip", "--python", self.python, *words, "--no-compile")

    def build(self, stage, source):
        for words in install_lines(stage):
            self.pip(*(word.replace("/src", str(source)) for word in words))

    def packages(self):
        return {each.name.lower(): each for each in distributions(path=[str(self.site)])}

    def borrow(self, packages):
        """Links them in, which spares pip the download. Nothing of ACE Fleet is ever borrowed."""
        for package in packages:
            tops = {file.parts[0] for file in package.files} - {"..", "__pycache__"}
            for top in tops if package.name != "ace-fleet" else ():
                if not (self.site / top).exists():
                    (self.site / top).symlink_to(package.locate_file(top))
