"""Django's PostgreSQL back end, with a timeout on every call.

The server's own limits end a slow statement, and free the locks of a client that has vanished.
A frozen server enforces none, and its kernel still answers TCP keepalives, so no libpq option
detects it. The client therefore gives up a little later by itself.
"""

from types import SimpleNamespace
from typing import Any

import psycopg
from django.db.backends.postgresql import base
from psycopg.pq import TransactionStatus

STATEMENT_SECONDS = 20
SILENCE_SECONDS = STATEMENT_SECONDS + 5
IDLE_TRANSACTION_SECONDS = 30


class _TimeoutConnection(psycopg.Connection[Any]):
    times_out = True

    def wait(self, gen: Any, *args: Any, **options: Any) -> Any:
        """psycopg waits for every reply of the server here."""
        options.setdefault("timeout", SILENCE_SECONDS if self.times_out else None)
        try:
            return super().wait(gen, *args, **options)
        except psycopg.OperationalError:
            if self.info.transaction_status != TransactionStatus.ACTIVE:
                raise
            self.pgconn.finish()  # or the next call would read this one's reply
            raise psycopg.OperationalError(f"no answer within {SILENCE_SECONDS} s") from None


class DatabaseWrapper(base.DatabaseWrapper):
    # The DB-API module that Django connects through.
    Database: Any = SimpleNamespace(**vars(psycopg) | {"connect": _TimeoutConnection.connect})

    def init_connection_state(self) -> None:
        super().init_connection_state()
        self._limit(STATEMENT_SECONDS, IDLE_TRANSACTION_SECONDS)

    def prepare_database(self) -> None:
        """Lifts the timeouts for `migrate` and backups, which may take any time."""
        self._limit(0, 0)
        self.connection.times_out = False

    def _limit(self, statement_seconds: int, idle_seconds: int) -> None:
        with self.cursor() as cursor:
            cursor.execute(
                f"SET statement_timeout = '{statement_seconds}s';"
                f"SET idle_in_transaction_session_timeout = '{idle_seconds}s'"
            )
