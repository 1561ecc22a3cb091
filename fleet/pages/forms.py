"""HTML forms over the REST serializers: these carry text both ways, and find what was edited."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from django.http import QueryDict

from bus.secret import Secret, SecretError
from fleet.clients.bus import fleet_secret

Kind = Literal[
    "text",
    "number",
    "lines",
    "several",
    "prose",
    "select",
    "secret",
    "secrets",
    "moment",
    "checkbox",
    "file",
]

_ENCRYPTED = "encrypted:"
_SECRET_KINDS = ("secret", "secrets")  # one line, or several


@dataclass(frozen=True)
class Input:
    """A field of a form. `several` has a checkbox for each choice, and a line for each other."""

    name: str  # the serializer's field
    label: str
    help: str = ""
    kind: Kind = "text"
    placeholder: str = ""
    required: bool = False
    choices: Mapping[str, str] = field(default_factory=dict)
    suggestions: Iterable[str] = ()
    splits: bool = True  # False: a comma is part of a list's entry
    takes_others: bool = True  # False: `several` has only its checkboxes
    replaces: str = ""  # the model's field of the secret that it overwrites or removes

    @property
    def digest_name(self) -> str:
        """The page carries the stored secret's digest under this name, which no input has."""
        return f"digest of {self.replaces}"

    def read(self, posted: QueryDict) -> str:
        """The posted text, spelt as `format` would spell the same value."""
        text = "\n".join(posted.getlist(self.name)).replace("\r\n", "\n")
        match self.kind:
            case "lines" | "several":
                return self.format(_entries(text.split("\n")))
            case "secret":
                return decrypted(text)
            case "secrets":
                return decrypted(text.strip())
            case "prose":
                return text if text.strip() else ""
        return text.strip()

    def parse(self, text: str) -> object:
        """A list may also be typed on one line, with commas."""
        if self.kind not in ("lines", "several"):
            return text
        return _entries(
            part
            for line in text.split("\n")
            for part in (re.split("[,;]", line) if self._splits(line) else [line])
        )

    def _splits(self, line: str) -> bool:
        has_query_string = "://" in line and "?" in line
        return self.splits and not (line in self.choices or has_query_string)

    def format(self, value: Any) -> str:
        match self.kind:
            case "lines":
                return "\n".join(value or ())
            case "several":
                return "\n".join(sorted(set(value or ())))
            case "moment":
                return str(value or "")[: len("2000-01-01T00:00")]
            case "checkbox":
                return "on" if value else ""
        return "" if value is None else str(value)

    def describe(self, text: str) -> str:
        shown = ", ".join(self.choices.get(line, line) for line in text.split("\n"))
        return f"“{shown}”" if shown else "blank"


@dataclass(frozen=True)
class BoundInput:
    input: Input
    text: str
    errors: Sequence[str] = ()

    @property
    def lines(self) -> list[str]:
        return self.text.split("\n") if self.text else []

    @property
    def unlisted(self) -> list[str]:
        """The values that are not among the choices, such as a worker that is down."""
        return [line for line in self.lines if line not in self.input.choices]


class Form:
    """A page's inputs, with what is stored and what the user has edited.

    The page carries the texts that it was opened with. An input that still has its text was not
    edited, so it is not saved, and a form left open cannot undo a newer change.
    """

    def __init__(
        self,
        inputs: Iterable[Input],
        stored: Mapping[str, Any] | None = None,
        posted: QueryDict | None = None,
        target: object = None,
    ) -> None:
        """`stored` is `target` as REST shows it, or None for an object that is yet to be made."""
        self._inputs = {each.name: each for each in inputs}
        self._is_new = stored is None
        self._stored = {n: each.format((stored or {}).get(n)) for n, each in self._inputs.items()}
        self._secret_digests = {
            each.digest_name: _digest(getattr(target, each.replaces, ""))
            for each in self._inputs.values()
            if each.replaces
        }
        self._opened_with = self._stored | self._secret_digests
        self._opened_with |= _opened_with(posted or QueryDict())
        typed = {} if posted is None else {n: each.read(posted) for n, each in self._inputs.items()}
        self._edits = {
            name: text
            for name, text in typed.items()
            if self._is_new or text != self._opened_with[name]
        }

    @property
    def stored_json(self) -> str:
        """For the hidden input `opened_with`."""
        return json.dumps(self._stored | self._secret_digests)

    def payload(self, defaults: object = None) -> dict[str, object]:
        """The body that a script would send. A cleared input takes its value from `defaults`."""
        body: dict[str, object] = {}
        for name, text in self._edits.items():
            if text or self._inputs[name].required:
                body[name] = self._inputs[name].parse(text)
            elif not self._is_new:
                body[name] = getattr(defaults, name, None)
        return body

    def errors(self) -> dict[str, list[str]]:
        """What no serializer can know to be wrong, such as a conflict with a newer change."""
        problems = {name: self._problem(self._inputs[name], t) for name, t in self._edits.items()}
        return {name: [problem] for name, problem in problems.items() if problem}

    def fields(self, errors: Mapping[str, Any] | None = None) -> list[BoundInput]:
        """The inputs with the edits, and with what is stored now for the rest."""
        bound = []
        for name, text in (self._stored | self._edits).items():
            each, found = self._inputs[name], _sentences((errors or {}).get(name, []))
            if each.kind in _SECRET_KINDS:
                text = _encrypted(text) if text and not found else ""
            bound.append(BoundInput(each, text, found))
        return bound

    def other_errors(self, errors: Mapping[str, Any]) -> list[str]:
        """The errors that belong to no input."""
        return [s for name in errors if name not in self._inputs for s in _sentences(errors[name])]

    def _problem(self, each: Input, text: str) -> str:
        stored = self._stored[each.name]
        if not self._is_new and stored not in (self._opened_with[each.name], text):
            return (
                f"Conflict: this was changed to {each.describe(stored)} after you opened the page. "
                f"Yours is {each.describe(text)}. Save again to replace it with yours."
            )
        if self._secret_digests.get(each.digest_name) != self._opened_with.get(each.digest_name):
            return (
                "Conflict: this secret was changed after you opened the page. "
                "To replace it, make your change again."
            )
        if each.kind == "select" and text and text not in each.choices and text != stored:
            return f"“{text}” is not in the list, or is no longer. Choose another."
        if each.kind in _SECRET_KINDS and text.startswith(_ENCRYPTED):
            return "Only a part of this was changed. Type all of it again."
        return ""


def decrypted(text: str) -> str:
    """A secret as it was typed, even if a form that came back with an error has held it since."""
    if text.startswith(_ENCRYPTED):
        with suppress(SecretError, ValueError):
            return _form_secret().decrypt(text.removeprefix(_ENCRYPTED))
    return text


def _encrypted(text: str) -> str:
    return _ENCRYPTED + _form_secret().encrypt(text)


def _digest(stored_secret: str) -> str:
    return _form_secret().derive(f"digest of {stored_secret}").hex()


def _form_secret() -> Secret:
    """A key of its own, so that a form cannot be used to decrypt what the database holds."""
    return Secret(fleet_secret().derive("forms").hex())


def _entries(texts: Iterable[str]) -> list[str]:
    return [text.strip() for text in texts if text.strip()]


def _opened_with(posted: QueryDict) -> dict[str, Any]:
    with suppress(ValueError, TypeError, RecursionError):
        return dict(json.loads(posted.get("opened_with", "")))
    return {}


def _sentences(errors: Any) -> list[str]:
    if isinstance(errors, Mapping):  # a list field's errors, by position
        return [f"Line {line + 1}: {error}" for line, found in errors.items() for error in found]
    return [str(error) for error in errors]
