"""Copies the whole database to a SQLite file, and back, while the fleet runs.

A copy keeps the migrations of the database that it came from, so any later version can migrate
it. It fits SQLite and PostgreSQL alike, and needs no `pg_dump` of the server's version.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from django.apps import apps
from django.apps.registry import Apps
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import connection, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.migrations.executor import MigrationExecutor
from django.db.models import AutoField, Model
from django.db.utils import ConnectionHandler

from fleet.audit.changes import Change
from fleet.audit.log import record
from fleet.db.schema import Schema
from fleet.models import Installation, UsageSettings
from fleet.usage.spending import kept_through_restore

_COPY = "copy"  # the file's alias, while it is open
_BATCH_ROWS = 2_000


class TooNew(Exception):
    """The backup has a migration that this version lacks."""


def holds_a_fleet() -> bool:
    tables = connection.introspection.table_names()
    return Installation._meta.db_table in tables and Installation.objects.exists()


def copy_out(file: Path) -> None:
    """Writes a consistent snapshot of the database to `file`, without blocking writers."""
    if connection.vendor == "sqlite":
        with connection.cursor() as cursor:
            cursor.execute("VACUUM INTO %s", [str(file)])
    with _opened(file) as copy:
        if connection.vendor != "sqlite":
            _copy_out_rows(copy)
        with copy.cursor() as cursor:  # session keys are credentials, stored in plain text
            cursor.execute("PRAGMA secure_delete = ON")
            cursor.execute("DELETE FROM django_session")


def copy_in(file: Path, name: str) -> None:
    """Replaces every row in one transaction. Control then publishes the restored catalog."""
    with _opened(file) as copy:
        if Schema(copy).unknown:
            raise TooNew
        call_command("migrate", database=_COPY, verbosity=0, skip_checks=True)
        call_command("migrate", verbosity=0, skip_checks=True)
        # Writers lock these two first, so locking in the same order meets no deadlock.
        models = sorted(_models(apps), key=lambda each: each not in (Installation, UsageSettings))
        tables = [model._meta.db_table for model in models]
        with transaction.atomic(), kept_through_restore():
            connection.ops.execute_sql_flush(connection.ops.sql_flush(no_style(), tables))
            for model in models:
                _copy_rows(model, copy, connections["default"])
            if connection.vendor == "postgresql":
                _advance_sequences(models)
            Installation.objects.update(catalog_version=secrets.token_hex(8))
            record(Change("restore", "backup", name))


def _copy_out_rows(copy: BaseDatabaseWrapper) -> None:
    connection.prepare_database()  # lifts the limits on a statement's time
    state = MigrationExecutor(copy).migrate(Schema(connection).latest)
    models = _models(state.apps)
    tables = ", ".join(connection.ops.quote_name(model._meta.db_table) for model in models)
    with transaction.atomic(), transaction.atomic(_COPY), connection.cursor() as cursor:
        cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        cursor.execute(f"LOCK TABLE {tables} IN ACCESS SHARE MODE")  # TRUNCATE ignores snapshots
        for model in models:
            _copy_rows(model, connections["default"], copy)


def _models(registry: Apps) -> list[type[Model]]:
    return list(registry.get_models(include_auto_created=True))


def _copy_rows(
    model: type[Model], source: BaseDatabaseWrapper, target: BaseDatabaseWrapper
) -> None:
    """Copies with plain SQL, since `bulk_create` would overwrite each `created_at`."""
    fields, quote = model._meta.concrete_fields, target.ops.quote_name
    columns = ", ".join(quote(str(field.column)) for field in fields)
    places = ", ".join(["%s"] * len(fields))
    insert = f"INSERT INTO {quote(model._meta.db_table)} ({columns}) VALUES ({places})"
    stored = model._base_manager.using(source.alias).values_list(*(f.attname for f in fields))
    rows = (
        [field.get_db_prep_save(value, target) for field, value in zip(fields, row, strict=True)]
        for row in stored.iterator(_BATCH_ROWS)
    )
    with target.cursor() as cursor:
        while batch := list(islice(rows, _BATCH_ROWS)):
            cursor.executemany(insert, batch)


def _advance_sequences(models: list[type[Model]]) -> None:
    """Moves each id sequence past the restored rows. Never back: `setval` is not rolled back."""
    with connection.cursor() as cursor:
        for meta in (model._meta for model in models if isinstance(model._meta.pk, AutoField)):
            table, key = map(connection.ops.quote_name, (meta.db_table, str(meta.pk.column)))
            cursor.execute(
                f"SELECT setval(name, GREATEST(nextval(name), (SELECT max({key}) FROM {table}))) "
                "FROM pg_get_serial_sequence(%s, %s) AS serial(name)",
                [table, meta.pk.column],
            )


@contextmanager
def _opened(file: Path) -> Iterator[BaseDatabaseWrapper]:
    scratch = {"init_command": "PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF"}
    settings = {"ENGINE": "django.db.backends.sqlite3", "NAME": file, "OPTIONS": scratch}
    connections[_COPY] = copy = ConnectionHandler({"default": {}, _COPY: settings})[_COPY]
    try:
        yield copy
    finally:
        copy.close()
        del connections[_COPY]
