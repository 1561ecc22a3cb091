"""The data folders of released versions, and ways to look into a fleet's."""

import json
import re
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, build_opener

from tests.ace_fleet.chat import Conversation

FROZEN = Path(__file__).with_name("versions")
PASSWORD = "the viewer's password"
UPSTREAM_KEY = "the outside engine's key"


def with_disk_tier(folder):
    """The flags of `up` that host the tiny model which the folder keeps."""
    sizes = "--dtype=float32", "--kv-tokens=256", "--disk-kv-tokens=256"
    return f"--model={folder / 'model'}", "--alias=tiny", *sizes


def ask_tiny(fleet, key):
    return Conversation(fleet.url, key, "Keep this.", model="tiny").say("Hello.", 1)


def thaw(version, folder):
    with tarfile.open(FROZEN / version / "data.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def sql(folder, statement, *values):
    with closing(sqlite3.connect(folder / "fleet.sqlite3", timeout=30)) as database, database:
        return database.execute(statement, values).fetchall()


def rows(folder):
    tables = sql(folder, "SELECT name FROM sqlite_master WHERE type = 'table'")
    return {name: sql(folder, f'SELECT * FROM "{name}" ORDER BY 1') for (name,) in tables}


def point_at(folder, version, *engines):
    """Puts these engines in place of the frozen fleet's. Returns its facts, changed likewise."""
    facts = (FROZEN / version / "facts.json").read_text()
    for old, engine in zip(json.loads(facts)["endpoints"], engines, strict=True):
        facts = facts.replace(old, engine.url)
        for table in rows(folder):
            for (column,) in sql(folder, "SELECT name FROM pragma_table_info(?)", table):
                change = f'UPDATE "{table}" SET "{column}" = replace("{column}", ?, ?)'
                sql(folder, f'{change} WHERE instr("{column}", ?)', old, engine.url, old)
    return json.loads(facts)


def sign_in(url, username, password):
    browser = build_opener(HTTPCookieProcessor())
    with browser.open(url) as page:
        token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', page.read().decode())[1]
    form = {"csrfmiddlewaretoken": token, "username": username, "password": password}
    with browser.open(page.url, urlencode(form).encode()) as reply:
        return "login" not in reply.url
