"""A PostgreSQL that has frozen holds no call of the control plane for ever."""

import subprocess
import sys

from benchmarks.rig.running_fleet import clean_environment
from benchmarks.rig.servers import Postgres
from tests.parts import SECRET_KEY

# In a process of its own, as Django takes one database for a process's life.
CLIENT = """
import django, psutil, pytest
django.setup()
from django.db import OperationalError, connection
from benchmarks.rig.process import frozen
from fleet.db.postgres import base

def ask(sql):
    with connection.cursor() as cursor:
        return cursor.execute(sql).fetchone()[0]

assert ask("SHOW statement_timeout") == f"{base.STATEMENT_SECONDS}s"
backend = psutil.Process(ask("SELECT pg_backend_pid()"))
patience, base.SILENCE_SECONDS = base.SILENCE_SECONDS, 0.2
with frozen([backend]), pytest.raises(OperationalError, match="no answer"):
    ask("SELECT 1")
base.SILENCE_SECONDS = patience
connection.close()
assert ask("SELECT 2") == 2
"""


def test_a_call_gives_up_and_the_next_connection_works():
    with Postgres() as postgres:
        environment = clean_environment() | {
            "DJANGO_SETTINGS_MODULE": "ace_fleet.settings",
            "DATABASE_URL": postgres.url,
            "ACE_SECRET_KEY": SECRET_KEY,
        }
        subprocess.run([sys.executable, "-c", CLIENT], env=environment, check=True, timeout=120)
