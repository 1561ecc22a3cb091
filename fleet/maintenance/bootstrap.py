"""Migrates the database and creates the admin at start-up. Import it after `django.setup()`."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from django.core.management import call_command
from django.db import DatabaseError, connection

from bus.secret import credential_digest
from fleet.catalog.publish import config_transaction
from fleet.clients.bus import fleet_secret
from fleet.db.schema import Schema
from fleet.models import ApiToken, Installation, Role, UsageSettings, User
from fleet.models.people import ADMIN


class BootstrapError(Exception):
    """The control plane cannot start. The message gives the cause and the fix."""


@dataclass(frozen=True)
class Credentials:
    """The credentials that this start generated. Only their hashes are stored."""

    admin_password: str | None
    admin_token: str | None


def prepare(admin_password: str | None, admin_token: str | None) -> Credentials:
    """Migrates the database, and sets up the user `admin` with an API token."""
    try:
        if connection.vendor == "sqlite":
            Path(connection.settings_dict["NAME"]).parent.mkdir(0o700, parents=True, exist_ok=True)
        if too_new := Schema(connection).too_new:
            raise BootstrapError(too_new)
        refuse_another_secret()
        call_command("migrate", verbosity=0, skip_checks=True)
    except (DatabaseError, OSError) as error:
        raise BootstrapError(
            f"The database cannot be used: {' '.join(str(error).split())}. "
            "Check DATABASE_URL, or the data folder if that is not set."
        ) from error
    with config_transaction():
        Installation.objects.get_or_create(pk=1, defaults={"secret_fingerprint": _fingerprint()})
        UsageSettings.objects.get_or_create(pk=1)
        admin_token = (admin_token or "").strip()
        first_start = not User.objects.exists()
        if not (first_start or admin_password or admin_token):
            return Credentials(None, None)  # a user or token that was removed stays removed
        admin = User.objects.update_or_create(username=ADMIN, defaults={"role": Role.ADMIN})[0]
        password = _set_password(admin, admin_password)
        token = _set_token(admin, admin_token) if first_start or admin_token else None
        return Credentials(password, token)


def _fingerprint() -> str:
    return fleet_secret().derive("fingerprint").hex()


def refuse_another_secret() -> None:
    if Installation._meta.db_table not in connection.introspection.table_names():
        return
    if Installation.objects.exclude(secret_fingerprint=_fingerprint()).exists():
        raise BootstrapError(
            "This database was made with another ACE_SECRET_KEY, and nothing was changed. Start "
            "with the original key, or begin afresh with another --data-dir or DATABASE_URL."
        )


def _set_password(admin: User, given: str | None) -> str | None:
    # Setting the same password again would sign everyone out.
    if admin.password and (not given or admin.check_password(given)):
        return None
    password = given or secrets.token_hex(10)
    admin.set_password(password)
    admin.save()
    return None if given else password


def _set_token(admin: User, given: str) -> str | None:
    fields = {"name": ADMIN, "user": admin, "role": Role.ADMIN}
    if not given:
        return ApiToken.issue(**fields).secret
    digest = credential_digest(given)
    if not ApiToken.objects.filter(digest=digest).exists():
        ApiToken.objects.update_or_create(
            name=ADMIN, defaults=fields | {"digest": digest, "hint": ""}
        )
    return None
