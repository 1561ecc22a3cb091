"""Notices when what this gateway knows of another gateway's requests can no longer be trusted."""

from bus.cache import Load
from gateway.limits.in_flight import PEER_SECONDS


class Peers:
    def __init__(self) -> None:
        self._latest: dict[str, tuple[int, float]] = {}  # each one's last entry, and when it came

    def has_gap(self, load: Load, now: float) -> bool:
        """Takes in the Load that begins an entry. Returns whether entries before it were lost."""
        latest = self._latest.get(load.gateway)
        self._latest[load.gateway] = load.sequence, now
        return latest is not None and load.sequence != latest[0] + 1

    def take_silent(self, now: float) -> list[str]:
        """The gateways that are idle, have died, or have lost Redis."""
        silent = [name for name, (_, at) in self._latest.items() if now - at > PEER_SECONDS]
        for name in silent:
            del self._latest[name]
        return silent
