"""A real `ace-fleet up` on a free port, driven as a user would, for benchmarks and tests."""

import json
import os
import re
import subprocess
import sys
import time
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from benchmarks.rig.process import until

ACE_FLEET = Path(sys.executable).with_name("ace-fleet")
_INHERITED = ("ACE_", "REDIS_URL", "DATABASE_URL", "DJANGO_", "TRITON_")


def clean_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(_INHERITED)}


class RunningFleet:
    """Keeps its data in `folder`/data, and what it prints in `folder`/up.log."""

    def __init__(
        self,
        folder: Path,
        *flags: str,
        environment: Mapping[str, str] | None = None,
        executable: Path = ACE_FLEET,
    ) -> None:
        self._log = folder / "up.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [executable, "up", "--port=0", f"--data-dir={folder / 'data'}", *flags],
                env=clean_environment() | dict(environment or {}),
                cwd=folder,
                stdout=log,
                stderr=log,
            )

    def __enter__(self) -> Self:
        try:
            until(lambda: "\ncurl " in self.output or self.process.poll() is not None, "`up`", 280)
            if self.process.poll() is not None:
                raise RuntimeError("The fleet did not start.")
        except BaseException as error:
            self.stop()
            error.add_note(self.output)
            raise
        self.url = self.printed("Console")
        self.token = self.printed("Admin token")
        self.key = self.printed("Dev key")
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait(90)

    @property
    def output(self) -> str:
        return self._log.read_text()

    def printed(self, label: str) -> str:
        found = re.search(rf"^  {label}: +(\S+)$", self.output, re.MULTILINE)
        return found[1] if found else ""

    def admin(self, path: str, body: object = None, method: str | None = None) -> Any:
        """A REST call: by default POST with a body, and GET without."""
        request = urllib.request.Request(
            f"{self.url}/api/v1/{path}",
            method=method,
            data=None if body is None else json.dumps(body).encode(),
            headers={"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request) as reply:
            return json.loads(reply.read() or "null")

    def new_key(self, tenant: str, **skills: bool) -> str:
        """Returns once the gateway has the key and its skills."""
        made = self.admin("dev_keys", {"name": f"{tenant}-{time.time_ns()}", "tenant": tenant})
        if skills:
            self.admin("dev_key/skills", {"dev_key": made["id"], "skills": skills})
        time.sleep(1)  # the time that a change is allowed to take
        return str(made["key"])
