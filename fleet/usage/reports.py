"""Reads rollups: one scope over time, or the members of a dimension side by side."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

from django.db.models import QuerySet, Sum

from bus.usage import NO_KEY
from fleet.access.visibility import EVERYTHING, Visible
from fleet.models import DevKey, Rollup, UsageSettings
from fleet.usage.figures import Figures, figures, has_only_whole_replies
from fleet.usage.log_sums import as_rollups, logged
from fleet.usage.request_log import url_of
from fleet.usage.totals import COLUMNS, Totals
from fleet.usage.windows import END_USER, FLEET, Scope, Window


@dataclass(frozen=True)
class Point:
    at: datetime
    figures: Figures


@dataclass(frozen=True)
class History:
    totals: Figures
    series: list[Point]


@dataclass(frozen=True)
class Member:
    member: str
    name: str
    figures: Figures


class _OverTime(NamedTuple):
    whole: Totals
    steps: dict[int, Totals]  # by start


class Report:
    """The usage figures of one window, at one moment. For a member, their keys are the fleet."""

    def __init__(self, window: Window, now: float, visible: Visible = EVERYTHING) -> None:
        self.window = window
        self.visible = visible
        self.settings = UsageSettings.current()
        self._starts = window.starts(now)
        self.since = datetime.fromtimestamp(self._starts[0], UTC)

    def history(self, scope: Scope) -> History:
        whole, steps = self._fleet if scope == FLEET else self._over_time(scope)
        totals = self.figures(whole, scope.dimension)
        series = [
            Point(
                datetime.fromtimestamp(start, UTC),
                figures(
                    steps[start],
                    scope.dimension,
                    self._fleet.steps[start],
                    self.settings,
                    whole_replies=totals.ttft_ms.whole_replies,  # one measure for a whole chart
                ),
            )
            for start in self._starts
        ]
        return History(totals, series)

    def ranking(self, dimension: str) -> list[str]:
        """The members that had requests, by prompt tokens, most first."""
        if self._needs_log(dimension):
            rows = logged(self.visible, dimension, self.since)
        else:
            rows = self._rollups(dimension).filter(requests__gt=0)
        sums = rows.values("member").annotate(tokens=Sum("prompt_tokens", default=0))
        ranked = sums.order_by("-tokens", "member")
        return [row["member"] for row in ranked]

    def members(self, dimension: str, members: Sequence[str]) -> list[Member]:
        totals: dict[str, Totals] = defaultdict(Totals)
        for row in self._rows(dimension, members, by_step=False):
            totals[row["member"]].add_row(row)
        labels = _labels(dimension, members)
        return [Member(*labels[each], self.figures(totals[each], dimension)) for each in members]

    def members_by_step(
        self, dimension: str, members: Sequence[str]
    ) -> Iterator[tuple[datetime, Member]]:
        """Each member's figures for each time step in which it had requests."""
        labels = _labels(dimension, members)
        rows = (row for row in self._rows(dimension, members) if row["requests"])
        for row in sorted(rows, key=itemgetter("member", "start")):
            totals, member = Totals(), row["member"]
            totals.add_row(row)
            found = self.figures(totals, dimension, row["start"])
            yield datetime.fromtimestamp(row["start"], UTC), Member(*labels[member], found)

    def figures(self, totals: Totals, dimension: str, start: int | None = None) -> Figures:
        """The figures over the whole window, or over the time step that begins at `start`."""
        fleet = self._fleet.whole if start is None else self._fleet.steps[start]
        whole_replies = has_only_whole_replies(totals)
        return figures(totals, dimension, fleet, self.settings, whole_replies=whole_replies)

    def _needs_log(self, dimension: str) -> bool:
        return self.visible.member is not None and dimension not in (FLEET.dimension, "dev_key")

    def _rows(
        self, dimension: str, members: Sequence[str], *, by_step: bool = True
    ) -> Iterable[dict[str, Any]]:
        """Without `by_step`, a row may cover the whole window, which is quicker from the log."""
        if self._needs_log(dimension):
            records = logged(self.visible, dimension, self.since)
            starts = self._starts if by_step else self._starts[:1]
            return as_rollups(records.filter(member__in=members), starts)
        rows = self._rollups(dimension).filter(member__in=members)
        return rows.values("member", "start", *COLUMNS)

    def _rollups(self, dimension: str) -> QuerySet[Any]:
        # A list of starts, unlike a range, lets the index go on to the member.
        starts = list(self._starts)
        rows = Rollup.objects.filter(step=self.window.step, dimension=dimension, start__in=starts)
        own = self.visible.key_ids
        return rows if own is None else rows.filter(dimension="dev_key", member__in=own)

    @cached_property
    def _fleet(self) -> _OverTime:
        return self._over_time(FLEET)

    def _over_time(self, scope: Scope) -> _OverTime:
        whole, steps = Totals(), defaultdict[int, Totals](Totals)
        rows = self._rows(scope.dimension, [scope.member])
        if scope == FLEET and self.visible.member:
            rows = self._rollups("dev_key").values("start", *COLUMNS)
        for row in rows:
            whole.add_row(row)
            steps[row["start"]].add_row(row)
        return _OverTime(whole, steps)


def names_of(dimension: str, members: Iterable[str]) -> dict[str, str]:
    if dimension == END_USER:
        return {member: member or "No end user" for member in members}
    if dimension != "dev_key":
        return {member: member or "Not routed" for member in members}
    names = {member: "Console" if member == str(NO_KEY) else f"Key {member}" for member in members}
    for key in DevKey.objects.filter(pk__in=names).only("name", "revoked_at"):
        names[str(key.pk)] = f"{key} (revoked)" if key.revoked_at else key.name
    return names


def _labels(dimension: str, members: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Each member's public id and its name. A replica's id is its latest URL."""
    return {
        member: (url_of(member) or member if dimension == "endpoint" else member, name)
        for member, name in names_of(dimension, members).items()
    }
