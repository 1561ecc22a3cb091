"""The programs that a worker's own settings allow it to run. No catalog can add to them."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from bus.runtimes import ACE, PLAIN_NAME, RUNTIMES


def allowed_executables(settings: Iterable[str]) -> dict[str, Path]:
    """Each setting is `NAME=PATH`, `NAME@BUILD=PATH`, or `NAME` to look on PATH.

    Raises ValueError with the cause.
    """
    names = [name for name in RUNTIMES if name != ACE]
    allowed = {}
    for setting in filter(str.strip, settings):
        name, _, given = (part.strip() for part in setting.partition("="))
        runtime, has_build, build = name.partition("@")
        if runtime not in names:
            raise ValueError(f"{name!r} is not one of {', '.join(names)}. Write NAME or NAME=PATH.")
        if has_build and not PLAIN_NAME.fullmatch(build):
            raise ValueError(f"Name a build with letters and digits, as in {runtime}@nightly=PATH.")
        wanted = Path(given or RUNTIMES[runtime].executable).expanduser()
        found = shutil.which(wanted.absolute() if "/" in given else wanted)
        if not found:
            example = f"{name}=/path/to/{RUNTIMES[runtime].executable}"
            raise ValueError(f"Found no executable {wanted}. Give it as {example}.")
        allowed[name] = Path(found).absolute()
    return allowed
