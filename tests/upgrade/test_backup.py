import json
import stat
import zipfile
from contextlib import suppress

import openai
import pytest

from ace_fleet.backup import archive
from benchmarks.rig.running_fleet import RunningFleet
from benchmarks.rig.servers import Postgres
from bus.secret import Secret
from tests.ace_fleet.chat import Conversation
from tests.ace_fleet.command import ace_fleet, rest
from tests.mock_engine import MockEngine
from tests.parts import wait_for
from tests.upgrade.freeze import SECRET
from tests.upgrade.frozen import FROZEN, rows, sign_in, sql, thaw

BACKUP = FROZEN / "0.1.0/backup.zip"


@pytest.fixture
def data(tmp_path):
    return thaw("0.1.0", tmp_path / "data")


def contents(folder):
    """Without the tables that a restore itself writes to, and with JSON's keys in any order."""

    def parsed(value):
        return json.loads(value) if isinstance(value, str) and value[:1] in ("[", "{") else value

    skipped = ("fleet_installation", "fleet_auditentry")
    found = {k: v for k, v in rows(folder).items() if k.startswith("fleet_") and k not in skipped}
    return {name: [list(map(parsed, row)) for row in table] for name, table in found.items()}


def test_a_running_fleet_is_backed_up_and_restored_and_its_gateway_goes_back(tmp_path):
    data, file = f"--data-dir={tmp_path / 'data'}", tmp_path / "a backup.zip"
    with RunningFleet(tmp_path, "--no-engine") as fleet, MockEngine().in_thread() as engine:

        def serves(key):
            with suppress(openai.APIError):
                return Conversation(fleet.url, key, "Be brief.").say("Hello.")

        admin = rest(fleet.url, fleet.token)
        admin("routing_rules", destination="mine", endpoint=engine.url, model_alias="default")
        assert "holds the fleet's secret" in ace_fleet("backup", file, data)
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        later = admin("dev_keys", name="later")["key"]
        wait_for(lambda: serves(later))

        ace_fleet("restore", file, data)
        wait_for(lambda: not serves(later))
        assert serves(fleet.key)

        [undo] = tmp_path.glob("data/before-restore-*.zip")
        ace_fleet("restore", undo, data, "--discard-current")
        wait_for(lambda: serves(later))

        password = ace_fleet("reset-password", data).split()[-1]
        assert not sign_in(fleet.url, "admin", fleet.printed("Admin password"))
        assert sign_in(fleet.url, "admin", password)
        typed = "\ufeff pass word é \r\n"
        ace_fleet("reset-password", "Admin", "--password-stdin", data, stdin=typed)
        assert sign_in(fleet.url, "admin", " pass word é ")


def test_every_row_survives_postgresql_and_a_restore_that_fails_changes_none(data, tmp_path):
    ace_fleet("restore", BACKUP, f"--data-dir={data}", "--discard-current")  # migrates it
    expected, back, out = contents(data), tmp_path / "back", tmp_path / "out.zip"
    sql(data, "UPDATE fleet_tenant SET name = name || '-changed'")
    sql(data, "UPDATE fleet_rollup SET member = member || char(0)")  # PostgreSQL refuses NUL
    ace_fleet("backup", unfit := tmp_path / "unfit.zip", f"--data-dir={data}")
    with Postgres() as postgres:
        fleet = {"DATABASE_URL": postgres.url, "ACE_SECRET_KEY": SECRET}
        fleet["ACE_DATA_DIR"] = str(tmp_path / "control")
        ace_fleet("restore", BACKUP, **fleet)
        [(unused,)] = postgres.query("SELECT nextval('fleet_devkey_id_seq')")
        assert unused > len(expected["fleet_devkey"])
        said = ace_fleet("restore", unfit, "--discard-current", status=1, **fleet)
        assert "no row was changed" in said
        assert "does not hold ACE_SECRET_KEY" in ace_fleet("backup", out, **fleet)
    assert "Set ACE_SECRET_KEY" in ace_fleet("restore", out, f"--data-dir={back}", status=1)
    ace_fleet("restore", out, f"--data-dir={back}", ACE_SECRET_KEY=SECRET)
    assert contents(back) == expected


def rezipped(path, **changes):
    with zipfile.ZipFile(BACKUP) as whole, zipfile.ZipFile(path, "w") as changed:
        for name in whole.namelist():
            changed.writestr(name, changes.get(name.split(".")[-1], bytes)(whole.read(name)))


def foreign(path):
    path.with_name("other").write_text("another fleet's database")
    archive.write(path, path.with_name("other"), Secret("another fleet's secret"), None)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.write_bytes(BACKUP.read_bytes()[:-100]), "not a whole backup"),
        (lambda path: path.write_text("version: 1"), "not a whole backup"),
        (lambda path: zipfile.ZipFile(path, "w").close(), "not a whole backup"),
        (lambda path: rezipped(path, sqlite3=lambda old: old[:-4096]), "checksum"),
        (lambda path: rezipped(path, json=lambda old: b'{"format": 2}'), "later version"),
        (foreign, "another secret"),
    ],
    ids=["torn", "text", "another zip", "edited", "later", "foreign"],
)
def test_an_archive_that_does_not_fit_is_refused(make, cause, data, tmp_path):
    def files():
        return {path: path.read_bytes() for path in data.rglob("*") if path.is_file()}

    before = files()
    make(file := tmp_path / "given.zip")
    assert cause in ace_fleet("restore", file, f"--data-dir={data}", status=1)
    assert files() == before


def test_a_backup_holds_no_login_and_replaces_no_other_file(data, tmp_path):
    [(login,)] = sql(data, "SELECT session_key FROM django_session")
    assert "not a backup" in ace_fleet("backup", data / "format", f"--data-dir={data}", status=1)
    assert "No fleet" in ace_fleet("backup", tmp_path, f"--data-dir={tmp_path}/typo", status=1)
    ace_fleet("backup", tmp_path, "--no-secret", f"--data-dir={data}")
    with zipfile.ZipFile(*tmp_path.glob("ace-fleet-*.zip")) as made:
        everything = b"".join(map(made.read, made.namelist()))
    assert login.encode() not in everything
    assert SECRET.encode() not in everything


def test_a_reset_refuses_a_weak_password_and_an_unknown_user(data):
    reset = ("reset-password", f"--data-dir={data}")
    ace_fleet("restore", BACKUP, f"--data-dir={data}", "--discard-current")  # migrates it
    assert "too short" in ace_fleet(*reset, "--password-stdin", stdin="short\n", status=1)
    assert "admins are: admin" in ace_fleet(*reset, "root", status=1)
