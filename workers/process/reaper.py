"""A process that ends its parent's children when the parent dies, even by SIGKILL.

It reads `+GROUP` and `-GROUP` lines from a pipe that only the parent holds open. Linux's
PDEATHSIG is no substitute: it follows the thread that forked, and macOS lacks it.
"""

import os
import signal
import sys
from contextlib import suppress


def kill_group(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
        os.killpg(group, signal.SIGKILL)


def main() -> None:
    groups: set[int] = set()
    for line in sys.stdin:
        if line.startswith("+"):
            groups.add(int(line[1:]))
        else:
            groups.discard(int(line[1:]))
    for group in groups:
        kill_group(group)


if __name__ == "__main__":
    main()
