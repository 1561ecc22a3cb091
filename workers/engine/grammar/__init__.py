"""Hold a reply to JSON, to a schema or to a tool call, with llguidance."""
