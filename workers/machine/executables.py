"""The programs that a worker's own settings allow it to run. No catalog can add to them."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from bus.runtimes import ACE, RUNTIMES


def allowed_executables(settings: Iterable[str]) -> dict[str, Path]:
    """Each setting is `NAME=PATH`, or `NAME` to look on PATH. Raises ValueError with the cause."""
    names = [name for name in RUNTIMES if name != ACE]
    allowed = {}
    for setting in filter(str.strip, settings):
        name, _, given = (part.strip() for part in setting.partition("="))
        if name not in names:
            raise ValueError(f"{name!r} is not one of {', '.join(names)}. Write NAME or NAME=PATH.")
        wanted = Path(given or RUNTIMES[name].executable).expanduser()
        found = shutil.which(wanted.absolute() if "/" in given else wanted)
        if not found:
            example = f"{name}=/path/to/{RUNTIMES[name].executable}"
            raise ValueError(f"Found no executable {wanted}. Give it as {example}.")
        allowed[name] = Path(found).absolute()
    return allowed
