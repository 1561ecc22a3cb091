"""A clock for lifetimes and ages that are also shown or stored as times of day."""

import time

_offset = 0.0


def steady_time() -> float:
    """The wall clock's time, except that it runs on from where it was when that is set back."""
    global _offset
    elapsed = time.monotonic()
    _offset = max(_offset, time.time() - elapsed)
    return elapsed + _offset
