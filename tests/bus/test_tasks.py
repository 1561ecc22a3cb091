"""A Celery worker of ours runs only signed tasks, and outlasts whatever Redis does."""

import base64
import json
import subprocess
import sys

import pytest
import redis
from celery import Celery

from ace_fleet.launch.redis_server import find_redis_server
from bus.secret import Secret
from bus.tasks import celery_settings
from bus.topics import COUNTS, TASKS_IGNORED
from tests.parts import SECRET_KEY, RedisServer, wait_for

QUEUE = "queue"
WORKER = f"""
import sys
from pathlib import Path
from celery import Celery
from bus.secret import Secret
from bus.tasks import celery_settings, run_worker

app = Celery(fixups=[])
app.conf.update(celery_settings(sys.argv[1], Secret.from_environment()))

@app.task(name="touch")
def touch(path):
    Path(path).touch()

run_worker(app, "{QUEUE}")
"""


@pytest.fixture(scope="module")
def server():
    with RedisServer(find_redis_server()) as server:
        server.url = server.url.removesuffix("/0")  # a URL need not name a database
        with subprocess.Popen([sys.executable, "-c", WORKER, server.url]) as worker:
            yield server
            worker.kill()


@pytest.fixture
def client(server):
    with redis.Redis.from_url(server.url) as client:
        yield client


def ask_to_touch(server, path, secret=SECRET_KEY, queue=QUEUE):
    with Celery(set_as_current=False, fixups=[]) as app:
        app.conf.update(celery_settings(server.url, Secret(secret)))
        with app.connection_for_write() as connection:
            app.send_task("touch", [str(path)], queue=queue, connection=connection)


def works(server, folder):
    ask_to_touch(server, folder / "signed")
    return wait_for((folder / "signed").exists, seconds=60)


def test_what_is_not_signed_is_ignored_and_counted(server, client, tmp_path):
    forged = tmp_path / "forged"
    ask_to_touch(server, forged, secret="another secret altogether")
    ask_to_touch(server, forged, queue="elsewhere")
    signed = json.loads(client.lpop("elsewhere"))
    signed["properties"]["delivery_info"]["routing_key"] = QUEUE
    body = base64.b64encode(json.dumps({"task": "touch", "args": [str(forged)]}).encode())
    plain = signed | {"content-type": "application/json", "body": body.decode()}
    renamed = signed | {"headers": {"task": "another"}}
    client.lpush(QUEUE, json.dumps(plain), json.dumps(renamed), "{}", "[]", b"\xff")

    assert works(server, tmp_path)
    assert client.hget(COUNTS, TASKS_IGNORED) == b"6"
    assert not forged.exists()


def test_it_outlasts_a_redis_that_refuses_writes(server, client, tmp_path):
    client.config_set("min-replicas-to-write", 1)
    wait_for(lambda: "errorstat_NOREPLICAS" in client.info("errorstats"))
    client.config_set("min-replicas-to-write", 0)
    assert works(server, tmp_path)


def test_it_outlasts_a_redis_that_comes_back_empty(server, tmp_path):
    server.stop()
    server.start()
    assert works(server, tmp_path)
