"""The SQL connection: its thread, its schema version and its PostgreSQL settings."""
