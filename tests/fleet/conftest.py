"""The control plane on a real socket, with a fresh database and an empty Redis for each test.

TEST_DATABASE_URL runs these tests on PostgreSQL.
"""

import os
import subprocess
import tempfile
from unittest import mock

import django
import pytest
from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.test import Client, override_settings

from benchmarks.rig.process import free_port
from benchmarks.rig.running_fleet import ACE_FLEET, clean_environment
from tests.browser import signed_in
from tests.parts import SECRET_KEY

_data_dir = tempfile.TemporaryDirectory(prefix="ace-fleet-tests-")
_environment = {
    "DJANGO_SETTINGS_MODULE": "ace_fleet.settings",
    "ACE_DATA_DIR": _data_dir.name,
    "ACE_GATEWAY_URL": "",
    "DATABASE_URL": os.environ.get("TEST_DATABASE_URL", ""),
}
with mock.patch.dict(os.environ, _environment):  # other packages' subprocesses must not see these
    django.setup()
settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]


@pytest.fixture(scope="session")
def migrated():
    call_command("migrate", verbosity=0)
    yield
    connection.close()
    _data_dir.cleanup()


@pytest.fixture
def blank_database(migrated, redis_url):
    call_command("flush", interactive=False, inhibit_post_migrate=True)
    with override_settings(REDIS_URL=redis_url):
        yield


@pytest.fixture
def database(blank_database):
    from fleet.maintenance.bootstrap import prepare
    from tests.fleet.control import PASSWORD, TOKEN

    prepare(PASSWORD, TOKEN)


@pytest.fixture
def fragile_redis(database, own_redis):
    """The control plane's Redis, for a test to stop. List it before `background`."""
    with override_settings(REDIS_URL=own_redis.url):
        yield own_redis


@pytest.fixture
def server(database):
    from tests.fleet.control import Server

    with Server() as server:
        yield server


@pytest.fixture
def background(server):
    server.start_background()


@pytest.fixture
def api(server):
    from tests.fleet.control import Api

    return Api(server.port)


@pytest.fixture(scope="module")
def gateway_url(shared_redis):
    port = free_port()
    environment = clean_environment() | {
        "REDIS_URL": shared_redis.url,
        "ACE_SECRET_KEY": SECRET_KEY,
    }
    with subprocess.Popen([ACE_FLEET, "gateway", f"--port={port}"], env=environment) as gateway:
        yield f"http://127.0.0.1:{port}"
        gateway.terminate()


@pytest.fixture
def console(database):
    """A signed-in client for pages."""
    from tests.fleet.control import PASSWORD

    client = Client(headers={"host": "localhost"})
    assert client.login(username="admin", password=PASSWORD)
    return client


@pytest.fixture
def page(server, background):
    from tests.fleet.control import PASSWORD

    with signed_in(server.url, PASSWORD) as page:
        yield page
