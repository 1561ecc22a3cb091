"""What is recorded of a request: its usage, its log line, counters, and evidence for its miss."""
