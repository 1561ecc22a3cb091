"""The manual's examples run."""

import re
import runpy
from pathlib import Path

import pytest

from radix_cache import POLICIES

MANUAL = Path(__file__).parents[2] / "docs" / "contributing" / "tree.md"


@pytest.mark.parametrize("number", range(3))
def test_example_leaves_a_sound_tree(number, tmp_path, monkeypatch):
    monkeypatch.setitem(POLICIES, "newest", None)  # so that an example's policy goes again
    script = tmp_path / "example.py"
    script.write_text(re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[number])
    runpy.run_path(str(script))["tree"].audit()
