"""What `ace-fleet apply` prints: the differences, or the mistakes with their lines."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import click

from ace_fleet.configuration.yaml_file import File, Unreadable

_MARKS = {"created": ("+", "green"), "changed": ("~", "yellow"), "deleted": ("-", "red")}
_UNLISTED_NAMED = 10


def unreadable(name: str, error: Unreadable) -> str:
    return f"Nothing was changed.\n{name}:{error.line}: {_printable(str(error))}"


def errors(name: str, file: File, found: Mapping[str, list[str]]) -> str:
    lines = ["Nothing was changed."]
    for place in sorted(found, key=file.line_of):
        field = re.sub(r"\.(\d+)\b", r"[\1]", place)
        problem = " ".join(found[place])
        lines.append(_printable(f"{name}:{file.line_of(place)}: {field}: {problem}"))
    return "\n".join(lines)


def outcome(result: Mapping[str, Any], fleet: str, dry_run: bool) -> Iterator[str]:
    for change in result["changes"]:
        yield from _change(change)
    counts = Counter(change["action"] for change in result["changes"])
    summary = ", ".join(f"{counts[action]} {action}" for action in _MARKS if counts[action])
    if not summary:
        yield f"No changes: the fleet at {fleet} already has all that the file says."
    elif dry_run:
        yield f"\nDry run: the fleet at {fleet} would have {summary}. Nothing was changed."
    else:
        yield f"\nApplied to the fleet at {fleet}: {summary}."
    if unlisted := result["unlisted"]:
        yield f"\nKept, though not in the file (--prune deletes these {len(unlisted)}):"
        yield from (f"  {name}" for name in unlisted[:_UNLISTED_NAMED])
        if len(unlisted) > _UNLISTED_NAMED:
            yield f"  and {len(unlisted) - _UNLISTED_NAMED} more"
    if result["new_keys"]:
        yield "\nNew dev keys. Save these: they are shown only once."
        yield from (f"  {key['key']}  {key['name']}" for key in result["new_keys"])
    for warning in filter(None, [*result["warnings"], result.get("warning")]):
        yield click.style(f"\nWarning: {warning}", fg="yellow")


def _change(change: Mapping[str, Any]) -> Iterator[str]:
    mark, colour = _MARKS[change["action"]]
    yield click.style(f"{mark} {change['kind'].replace('_', ' ')} {change['name']}", fg=colour)
    before, after = change["before"], change["after"] or {}
    for field in after:
        if before:
            yield f"    {field}: {_shown(before[field])} → {_shown(after[field])}"
        elif field != "name":
            yield f"    {field}: {_shown(after[field])}"


def _shown(value: object) -> str:
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def _printable(text: str) -> str:
    """Escapes control characters, since a message may quote the file."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
