"""What the gateways say of the requests for each deployment that may sleep."""

import time
from collections.abc import Collection
from math import inf

from bus.link import BusError, Link
from bus.presence import Demand
from bus.topics import DEMAND


class FleetDemand:
    """Times are this process's monotonic clock, so the machines' clocks need not agree."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._reports: list[Demand] = []
        self._asked_at: dict[str, float] = {}
        self._complete_from = -inf

    @property
    def is_complete(self) -> bool:
        """False while Redis is away, and until every gateway has had time to report again."""
        return time.monotonic() >= self._complete_from

    def doubt(self) -> None:
        self._complete_from = time.monotonic() + DEMAND.lifetime_seconds

    async def read(self, deployments: Collection[str]) -> None:
        began = time.monotonic()
        try:
            gateways = await self._link.present(DEMAND) if deployments else []
        except BusError:
            self.doubt()
            return
        self._reports = [each for gateway in gateways for each in gateway.destinations]
        self._asked_at = {name: self._asked_at.get(name, began) for name in deployments}
        for report in self._reports:
            name = report.destination
            if name in deployments and report.idle_seconds is not None:
                self._asked_at[name] = max(self._asked_at[name], began - report.idle_seconds)

    def asked_at(self, deployment: str) -> float:
        """When a request for it last ran or waited; before any, when it was first seen."""
        return self._asked_at.get(deployment, time.monotonic())

    def is_awaited(self, replica: str) -> bool:
        return any(report.awaited == replica for report in self._reports)

    def is_in_use(self, replica: str) -> bool:
        """Whether a gateway has a request on it, or may still send it one."""
        return not self.is_complete or any(replica in each.in_use for each in self._reports)
