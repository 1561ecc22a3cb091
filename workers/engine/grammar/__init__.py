"""Constrain a reply to JSON, a schema or a tool call, with llguidance."""
