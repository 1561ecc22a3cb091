"""Django's PostgreSQL back end, with a time-out on every call.

The server's own limits end a slow statement, and free the locks of a client that has vanished.
A frozen server enforces none, so the client gives up a little later by itself.
"""

from typing import Any

import psycopg
from django.db.backends.postgresql import base
from psycopg.pq import TransactionStatus

STATEMENT_SECONDS = 20
SILENCE_SECONDS = STATEMENT_SECONDS + 5
IDLE_TRANSACTION_SECONDS = 30


class _Impatient(psycopg.Connection[Any]):
    def wait(self, gen: Any, *args: Any, **options: Any) -> Any:
        """Every exchange with the server passes through here."""
        try:
            return super().wait(gen, *args, **{"timeout": SILENCE_SECONDS} | options)
        except psycopg.OperationalError:
            if self.info.transaction_status != TransactionStatus.ACTIVE:
                raise
            self.pgconn.finish()  # or the next call would read this one's reply
            raise psycopg.OperationalError(f"no answer within {SILENCE_SECONDS} s") from None


class DatabaseWrapper(base.DatabaseWrapper):
    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        connection = super().get_new_connection(conn_params)
        connection.__class__ = _Impatient  # Django has no setting for the class
        return connection

    def init_connection_state(self) -> None:
        super().init_connection_state()
        self._limit(STATEMENT_SECONDS, IDLE_TRANSACTION_SECONDS)

    def prepare_database(self) -> None:
        """Only `migrate` calls this, and an index on a large table may take any time."""
        self._limit(0, 0)
        self.connection.__class__ = psycopg.Connection

    def _limit(self, statement_seconds: int, idle_seconds: int) -> None:
        with self.cursor() as cursor:
            cursor.execute(
                f"SET statement_timeout = '{statement_seconds}s';"
                f"SET idle_in_transaction_session_timeout = '{idle_seconds}s'"
            )
