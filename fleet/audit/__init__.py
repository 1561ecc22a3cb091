"""The audit log, written by comparing the configuration before and after each change."""
