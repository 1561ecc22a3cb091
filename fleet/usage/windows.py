"""The time windows that usage is shown over, and the dimensions that it is grouped by."""

from dataclasses import dataclass
from typing import NamedTuple

MINUTE, HOUR, DAY = 60, 3600, 86_400


@dataclass(frozen=True)
class Window:
    """A time window. It has its own rollups, so reading it costs the same at any traffic."""

    name: str
    label: str
    step: int  # seconds
    steps: int
    kept: int  # seconds

    def start_of(self, at: float) -> int:
        return int(at // self.step) * self.step

    def starts(self, now: float) -> range:
        """The start times of the window's steps. The last step is still in progress."""
        end = self.start_of(now) + self.step
        return range(end - self.steps * self.step, end, self.step)


WINDOWS = {
    window.name: window
    for window in (
        Window("live", "Live", step=10, steps=30, kept=10 * MINUTE),
        Window("1h", "1 hour", step=MINUTE, steps=60, kept=2 * HOUR),
        Window("24h", "24 hours", step=30 * MINUTE, steps=48, kept=2 * DAY),
        Window("7d", "7 days", step=6 * HOUR, steps=28, kept=8 * DAY),
        Window("30d", "30 days", step=DAY, steps=30, kept=400 * DAY),
    )
}

END_USER = "end_user"
NO_END_USER, OTHER_END_USERS = "", "(others)"  # two members of that dimension

# Each names a field of a request's record.
DIMENSIONS = {
    "model_alias": "Alias",
    "endpoint": "Endpoint",
    "tenant": "Tenant",
    "dev_key": "Key",
    END_USER: "End user",
}


class Scope(NamedTuple):
    dimension: str
    member: str


FLEET = Scope("fleet", "")
