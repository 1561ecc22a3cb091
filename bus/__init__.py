"""Typed, signed messages between processes, and where they live in Redis."""
