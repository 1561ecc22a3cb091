"""Runs an engine's process: `ace` runs our own, and `external` another project's server."""
