"""An end user's keyed hash, which an operator can have stored in place of the name."""

import re

from bus.secret import Secret

HASH_PATTERN = "^hash:[0-9a-f]{24}$"


def hashed_end_user(secret: Secret, name: str) -> str:
    """The same in every process of a fleet. A hash is returned as it is."""
    if re.fullmatch(HASH_PATTERN, name):
        return name
    return f"hash:{secret.derive(f'end user:{name}').hex()[:24]}"
