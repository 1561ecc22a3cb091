"""Child processes: starting them, reading their logs, and ending them."""
