"""Runs `ace-fleet` to its end, as a user would."""

import json
import subprocess
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from benchmarks.rig.running_fleet import ACE_FLEET, clean_environment


def ace_fleet(*words, status=0, stdin="", executable=ACE_FLEET, **environment):
    done = subprocess.run(
        [executable, *map(str, words)],
        env=clean_environment() | environment,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout + done.stderr


def doctor(*flags, **options):
    """What it did not find in order, by the name of the check."""
    findings = json.loads(ace_fleet("doctor", "--json", "--port=0", *flags, **options))
    troubles = [each for each in findings if each["level"] != "ok"]
    assert all(each["fix"] for each in troubles)
    return {each["check"]: f"{each['level']}: {each['detail']} {each['fix']}" for each in troubles}


def rest(url, token):
    """Calls the REST API: GET without fields, POST with them."""

    def call(path, method=None, /, **fields):
        body = json.dumps(fields).encode() if fields else None
        headers = {"Authorization": f"Bearer {token}"}
        try:
            with urlopen(Request(f"{url}/api/v1/{path}", body, headers, method=method)) as reply:
                return json.loads(reply.read() or "null")
        except HTTPError as error:
            error.add_note(error.read().decode())
            raise

    return call
