"""What this copy of ACE Fleet was installed with, and the command that would add the rest."""

import json
import shlex
import sys
from importlib import metadata
from importlib.util import find_spec

DISTRIBUTION = "ace-fleet"


def install_engine_extra() -> str:
    """The pip command for the `engine` extra, from the source of this install (PEP 610)."""
    origin = json.loads(metadata.distribution(DISTRIBUTION).read_text("direct_url.json") or "{}")
    source = origin.get("url")
    if vcs := origin.get("vcs_info"):
        source = f"{vcs['vcs']}+{source}@{vcs['commit_id']}"
    pip = [sys.executable, "-m", "pip"] if find_spec("pip") else ["pip", "--python", sys.executable]
    editable = ["--editable"] if origin.get("dir_info", {}).get("editable") else []
    wanted = f"{DISTRIBUTION}[engine] @ {source}" if source else f"{DISTRIBUTION}[engine]"
    return shlex.join([*pip, "install", *editable, wanted])
