"""Admission: each key's limits, and the bounds on uploads."""
