"""Compares two snapshots of the configuration, with secrets masked."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

Fields = dict[str, Any]


@dataclass(frozen=True)
class Hidden:
    """A secret, or its hash: compared, but never shown."""

    value: str = field(repr=False)


@dataclass(frozen=True)
class Reference:
    """A foreign key, compared by id, so that renaming its target does not count as a change."""

    id: int
    name: str = field(compare=False)


@dataclass(frozen=True)
class Stored:
    name: str
    fields: Fields


Snapshot = Mapping[tuple[str, int], Stored]  # by kind and id


@dataclass(frozen=True)
class Change:
    action: str
    kind: str
    name: str
    before: Fields | None = None
    after: Fields | None = None


def differences(before: Snapshot, after: Snapshot) -> Iterator[Change]:
    for (kind, pk), new in after.items():
        old = before.get((kind, pk))
        if old is None:
            yield Change("created", kind, new.name, after=_whole(new))
        elif changed := [name for name in new.fields if new.fields[name] != old.fields[name]]:
            was = {name: _shown(old.fields[name]) for name in changed}
            now = {name: _shown(new.fields[name], secret="(changed)") for name in changed}
            yield Change("changed", kind, new.name, was, now)
    for (kind, pk), old in before.items():
        if (kind, pk) not in after:
            yield Change("deleted", kind, old.name, before=_whole(old))


def _whole(stored: Stored) -> Fields:
    shown = {name: _shown(value) for name, value in stored.fields.items()}
    return {name: value for name, value in shown.items() if value not in (None, "", [], {})}


def _shown(value: object, secret: str = "(hidden)") -> object:
    match value:
        case Hidden():
            return secret if value.value else None
        case Reference():
            return value.name
        case list():
            return [_shown(each) for each in value]
        case datetime():
            return value.isoformat()
    return value
