"""HTML forms over the REST serializers: these carry text both ways, and validate nothing."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from django.http import QueryDict

Kind = Literal["text", "number", "lines", "prose", "select", "secret", "moment", "checkbox", "file"]


@dataclass(frozen=True)
class Input:
    name: str  # the serializer's field
    label: str
    help: str = ""
    kind: Kind = "text"
    placeholder: str = ""
    required: bool = False
    nullable: bool = False  # blank clears the value; otherwise blank leaves it as it is
    choices: Mapping[str, str] = field(default_factory=dict)
    suggestions: Iterable[str] = ()

    def parse(self, text: str) -> object:
        match self.kind:
            case "lines":
                return [line.strip() for line in text.splitlines() if line.strip()]
        return text

    def format(self, value: Any) -> str:
        match self.kind:
            case "lines":
                return "\n".join(value or ())
            case "moment":
                return str(value or "")[: len("2000-01-01T00:00")]
        return "" if value is None else str(value)


@dataclass(frozen=True)
class BoundInput:
    input: Input
    text: str
    errors: Sequence[str] = ()


def payload(inputs: Iterable[Input], posted: QueryDict) -> dict[str, object]:
    """The JSON body that a script would send to do the same."""
    body: dict[str, object] = {}
    for each in inputs:
        text = posted.get(each.name, "").strip()
        if text or each.required:
            body[each.name] = each.parse(text)
        elif each.nullable:
            body[each.name] = None
    return body


def from_stored(inputs: Iterable[Input], stored: Mapping[str, Any]) -> list[BoundInput]:
    return [BoundInput(each, each.format(stored.get(each.name))) for each in inputs]


def from_posted(inputs: Iterable[Input], posted: QueryDict, errors: Any) -> list[BoundInput]:
    """Binds the posted text and its errors to the inputs. Secrets are left blank."""
    return [
        BoundInput(
            each,
            "" if each.kind == "secret" else posted.get(each.name, ""),
            _sentences(errors.get(each.name, [])),
        )
        for each in inputs
    ]


def _sentences(errors: Any) -> list[str]:
    if isinstance(errors, Mapping):  # a list field's errors, by position
        return [f"Line {line + 1}: {error}" for line, found in errors.items() for error in found]
    return [str(error) for error in errors]
