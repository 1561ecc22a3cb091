"""Prefixes that move between engines: on demand, and when an engine stops."""
