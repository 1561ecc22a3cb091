"""Finds, in what a program printed before it exited, the line that says why."""

import re
from collections.abc import Sequence

_WARNING = re.compile(r"Warning\b|\bWARN|\bwarn(?:ing)?[:(]|\[W\d|^[\d.]+ W ")
# vLLM's server follows its engine's exception with one of its own, which only points to it.
_EXCEPTION = re.compile(r"(?<![\w.])[\w.]*(?:Error|Exception): (?!.*(?:root cause|stack trace)).+")
_ERROR = re.compile(r"^[\d.]+ E |\b(?:[Ee]rror|ERROR|[Ff]atal|FATAL)\b")


def exit_cause(lines: Sequence[str]) -> str:
    """Python's last exception, or else the first error, which the later ones follow from.

    Empty if there is neither: a program that is killed says nothing of it.
    """
    lines = [line for line in lines if not _WARNING.search(line)]
    for line in reversed(lines):
        exception = _EXCEPTION.search(line)
        if exception:
            return exception[0]
    return next(filter(_ERROR.search, lines), "")
