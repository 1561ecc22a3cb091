"""A real ACE engine sleeps and wakes under `up`."""

import signal
from contextlib import suppress
from urllib.request import urlopen

import psutil

from benchmarks.rig.running_fleet import RunningFleet
from benchmarks.rig.tiny_model import save_tiny_model
from tests.ace_fleet.chat import Conversation, text
from tests.parts import wait_for


def children(fleet, word):
    found = []
    for child in psutil.Process(fleet.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * (word in " ".join(child.cmdline()))
    return found


def test_it_sleeps_through_a_restart_of_redis_and_control_and_wakes_with_its_cache(tmp_path):
    flags = f"--model={save_tiny_model(tmp_path / 'model')}", "--disk-kv-tokens=8192"
    with RunningFleet(tmp_path, *flags, "--device=cpu") as fleet:
        path = f"deployments/{fleet.admin('deployments')['results'][0]['id']}"

        def is_asleep():
            with suppress(OSError):
                return fleet.admin(path)["status"] == "asleep"

        chat = Conversation(fleet.url, fleet.key, text(150, seed=1)).say("Hello.")
        before = chat.usage.prompt_tokens
        [listed] = chat.client.models.list().data
        fleet.admin(path, {"idle_seconds": 2}, "PATCH")
        wait_for(is_asleep, seconds=90)

        for word in ("unixsocket", "ace_fleet.asgi"):
            [process] = children(fleet, word)
            process.send_signal(signal.SIGKILL)
        wait_for(is_asleep, seconds=90)
        assert not children(fleet, "workers.engine")
        with urlopen(f"{fleet.url}/readyz") as reply:
            assert reply.status == 200
        assert chat.client.models.list().data == [listed]

        assert chat.say("And again.").cached >= before
