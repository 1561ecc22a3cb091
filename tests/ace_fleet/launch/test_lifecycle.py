import signal
import socket
from contextlib import suppress
from urllib.parse import urlsplit

import openai
import psutil

from benchmarks.rig.process import alive
from benchmarks.rig.running_fleet import RunningFleet
from tests.ace_fleet.chat import Conversation
from tests.parts import MODEL, wait_for

SMALL = (f"--model={MODEL}", "--kv-tokens=1024")


def family(fleet):
    return psutil.Process(fleet.process.pid).children(recursive=True)


def answers(fleet, key):
    with suppress(openai.APIError):
        return Conversation(fleet.url, key, "Be brief.").say("Hello.", 1)


def test_ctrl_c_finishes_a_stream_ends_every_process_and_keeps_the_data(tmp_path):
    (tmp_path / "workers.py").write_text("raise SystemExit('the user\\'s file shadowed ours')")
    with RunningFleet(tmp_path, *SMALL) as first:
        processes = family(first)
        client = openai.OpenAI(base_url=f"{first.url}/v1", api_key=first.key)
        stream = client.chat.completions.create(
            model="default",
            messages=[{"role": "user", "content": "Count."}],
            max_tokens=100,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        next(stream)
        first.process.send_signal(signal.SIGINT)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert first.process.wait(60) == 0
        assert not alive(processes)
        assert "Traceback" not in first.output

    with RunningFleet(tmp_path, "--no-engine") as second:
        assert not any((second.key, second.token, second.printed("Admin password")))
        assert "ACE_ADMIN_PASSWORD" in second.output
        second.token = first.token
        [record] = second.admin("requests")["results"]
        assert record["completion_tokens"] == 100


def test_each_process_is_started_again_and_even_sigkill_leaves_none(tmp_path):
    with RunningFleet(tmp_path, *SMALL) as fleet:
        for name in ("redis.sock", "ace_fleet.asgi", "workers.engine", "ace_fleet worker"):
            [victim] = [p for p in alive(family(fleet)) if name in " ".join(p.cmdline())]
            doomed = [victim, *victim.children()]
            victim.kill()
            wait_for(lambda: not alive(doomed))  # noqa: B023
            wait_for(lambda: answers(fleet, fleet.key), seconds=90)
        key = fleet.new_key("after")
        wait_for(lambda: answers(fleet, key))
        processes = family(fleet)
        fleet.process.kill()
        wait_for(lambda: not alive(processes))


def test_a_stopping_fleet_refuses_new_callers_at_once(tmp_path):
    with RunningFleet(tmp_path, "--no-engine") as fleet:

        def refuses():
            with socket.socket() as caller:
                return caller.connect_ex(("127.0.0.1", urlsplit(fleet.url).port)) != 0

        [worker] = [p for p in family(fleet) if "ace_fleet worker" in " ".join(p.cmdline())]
        worker.suspend()  # as if it were writing a disk tier
        fleet.process.terminate()
        try:
            wait_for(refuses, seconds=30)
        finally:
            worker.resume()
        assert fleet.process.wait(60) == 0
