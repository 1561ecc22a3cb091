"""One part of the document. Its fields, their defaults and their checks are those of REST."""

from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any, ClassVar

from django.db.models import QuerySet
from rest_framework.exceptions import ValidationError
from rest_framework.fields import Field, empty
from rest_framework.serializers import Serializer

from fleet.serializers.fields import Name, Strict

Entry = dict[str, Any]


class Section:
    """Loads its objects when constructed, so that it sees what earlier sections have saved."""

    title: ClassVar[str]
    objects: ClassVar[QuerySet[Any]]
    serializer: ClassVar[type[Strict]]
    extras: ClassVar[Entry] = {}  # fields that REST does not take here, with their defaults
    always_written: ClassVar[tuple[str, ...]] = ()  # fields exported even at their defaults
    kept_if_omitted: ClassVar[tuple[str, ...]] = ()  # fields that an earlier release's file lacks

    def __init__(self) -> None:
        self._fields = {n: f for n, f in self.serializer().fields.items() if not f.read_only}
        self._readable = {n: f for n, f in self._fields.items() if not f.write_only}
        self.defaults = self._defaults(self._readable) | self.extras
        self.stored = list(self.objects.order_by("id"))
        self.new_keys: list[Entry] = []
        self.missing_secrets: list[str] = []  # a warning for each that an export left out
        self._saved: list[Strict] = []

    def identity(self, entry: Entry) -> Hashable:
        """The key that matches an entry of the document to a stored object."""
        return clean_name(entry.get("name"))

    def describe(self, target: Any) -> Entry:
        """The object as an entry of the document, without its secrets."""
        return {name: _read(field, target) for name, field in self._readable.items()}

    def is_exported(self, target: Any) -> bool:
        return True

    def is_prunable(self, target: Any) -> bool:
        return True

    def export(self) -> list[Entry]:
        return [
            {
                name: value
                for name, value in self.describe(target).items()
                if name in self.always_written or value != self.defaults.get(name)
            }
            for target in filter(self.is_exported, self.stored)
        ]

    def index(self, entries: list[Entry]) -> dict[Hashable, Any]:
        """The stored objects, by the identity under which `entries` would name them."""
        return {self.identity(self.describe(target)): target for target in self.stored}

    def complete(self, given: object) -> Entry:
        """Checks an entry's field names, and fills in the defaults of missing or blank fields."""
        known = [*self._fields, *self.extras]
        if not isinstance(given, dict):
            raise ValidationError(f"Expected fields, such as `{known[0]}: …`.")
        if unknown := [name for name in given if name not in known]:
            problem = f"Unknown field. The fields are: {', '.join(known)}."
            raise ValidationError(dict.fromkeys(unknown[:20], problem))
        entry = _merge(self.defaults, given)
        for name in self.kept_if_omitted:
            if given.get(name) is None and self.identity(entry) in self._described:
                entry[name] = self._described[self.identity(entry)][name]
        return entry

    def save(self, target: Any, entry: Entry) -> Any:
        """`target` is None for an object that is new."""
        fields = {name: entry[name] for name in entry if name in self._fields}
        serializer = self.serializer(target, fields, context={"from_file": True})
        serializer.is_valid(raise_exception=True)
        self._saved.append(serializer)
        return serializer.save()

    def warnings(self) -> list[str]:
        """Call it once every section is saved, since an entry may name what a later one creates."""
        return self.missing_secrets + [
            f"{self.title}: {each.instance}: {warning}"
            for each in self._saved
            for warning in each.find_warnings(each.instance)
        ]

    @cached_property
    def _described(self) -> dict[Hashable, Entry]:
        return {self.identity(entry): entry for entry in map(self.describe, self.stored)}

    def _defaults(self, fields: Mapping[str, Field[Any, Any, Any, Any]]) -> Entry:
        defaults: Entry = {}
        for name, field in fields.items():
            if isinstance(field, Serializer) and field.source == "*":
                defaults[name] = self._defaults(dict(field.fields))
            elif field.default is not empty:
                defaults[name] = field.default
            elif not field.required:
                defaults[name] = getattr(self.objects.model(), field.source_attrs[0])
        return defaults


def clean_name(given: object) -> str | None:
    """The name as it would be stored. None if it is invalid, which the serializer then reports."""
    try:
        return str(Name(max_length=2000).run_validation(given))
    except ValidationError:
        return None


def same_value(given: object, stored: object) -> bool:
    """Compares values. The YAML reader gives only text, so `5` equals `"5"`."""
    match given, stored:
        case dict(fields), dict(kept):
            return fields.keys() == kept.keys() and all(
                same_value(fields[name], kept[name]) for name in kept
            )
        case list(items), list(kept_items):
            return len(items) == len(kept_items) and all(map(same_value, items, kept_items))
        case str(), bool():
            return given == str(stored).lower()
        case str(), int() | float():
            return given == str(stored)
    return given == stored


def _read(field: Field[Any, Any, Any, Any], target: Any) -> Any:
    value = field.get_attribute(target)
    if getattr(value, "pk", value) is None:
        return None
    shown = field.to_representation(value)
    if isinstance(shown, dict):
        return {name: each for name, each in shown.items() if each is not None}
    return shown


def _merge(defaults: Entry, given: Entry) -> Entry:
    merged = dict(defaults)
    for name, value in given.items():
        if isinstance(value, dict) and isinstance(defaults.get(name), dict):
            merged[name] = _merge(defaults[name], value)
        elif value is not None:
            merged[name] = value
    return merged
