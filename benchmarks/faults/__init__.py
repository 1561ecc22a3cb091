"""Breaks each part of a fleet under load, and measures what that costs."""
