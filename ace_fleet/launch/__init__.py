"""Starts and supervises the processes of `up` and of `control`."""
