"""What a check is given, and what it finds."""

from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

Role = Literal["up", "control", "gateway", "worker", "fleet"]


class CheckOptions(NamedTuple):
    role: Role
    data_dir: Path
    host: str
    port: int


class Finding(Struct, frozen=True):
    level: Literal["ok", "warn", "fail"]
    check: str
    detail: str
    fix: str = ""


def ok(check: str, detail: str) -> Finding:
    return Finding("ok", check, detail)


def warn(check: str, detail: str, fix: str) -> Finding:
    """A finding that degrades the fleet, but does not stop it from serving."""
    return Finding("warn", check, detail, fix)


def fail(check: str, detail: str, fix: str) -> Finding:
    return Finding("fail", check, detail, fix)


def refused(check: str, message: str) -> Finding:
    """Makes a failure from a start-up error message, whose last sentence is the fix."""
    cause, _, fix = message.rpartition(". ")
    return fail(check, f"{cause}." if cause else "It is missing, or not valid.", fix)
