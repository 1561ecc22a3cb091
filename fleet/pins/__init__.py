"""Pins: prefixes that control prefills on every engine of an alias, and keeps there."""
