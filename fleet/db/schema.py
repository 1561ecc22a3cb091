"""How a database's migrations compare with those of this version."""

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.migrations.loader import MigrationLoader

Migration = tuple[str, str]  # its app, and its name


class Schema:
    def __init__(self, database: BaseDatabaseWrapper) -> None:
        loader = MigrationLoader(database)
        known, applied = set(loader.graph.nodes), set(loader.applied_migrations or ())
        self.pending: list[Migration] = sorted(known - applied)
        self.unknown: list[Migration] = sorted(applied - known)
        self.latest: list[Migration] = list(dict(sorted(applied & known)).items())  # of each app

    @property
    def too_new(self) -> str:
        """An error message if a later version has migrated the database, and otherwise ""."""
        if not self.unknown:
            return ""
        return (
            f"A later version of ACE Fleet has migrated this database ({self.unknown[-1][1]}), and "
            "nothing was changed. Install that version, or restore an earlier backup into an "
            "empty database."
        )
