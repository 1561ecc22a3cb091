"""What the <line-chart> element draws. A page shows one with parts/chart.html."""

from collections.abc import Sequence
from typing import Literal

import msgspec


class Line(msgspec.Struct, frozen=True):
    name: str
    y: Sequence[float | None]  # None leaves a gap
    tone: int = 1  # a colour, from 1 to 6
    dashed: bool = False


class Chart(msgspec.Struct, frozen=True):
    title: str
    unit: Literal["count", "rate", "ms"]
    x: Sequence[float]
    lines: Sequence[Line]
    axis: Literal["time", "tokens"] = "time"  # Unix time, or a logarithmic scale of tokens
    log: bool = False
    note: str = ""

    def as_json(self) -> str:
        return msgspec.json.encode(self).decode()
