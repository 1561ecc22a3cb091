"""The gateway's routes, and what it answers without an engine."""
