"""Exports the configuration as one document, and makes the configuration match one."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from django.db import transaction
from rest_framework.exceptions import ValidationError

from fleet.audit.changes import Change
from fleet.catalog.publish import config_transaction
from fleet.catalog.removal import InUse, remove
from fleet.configuration.section import Entry, Section, same_value
from fleet.configuration.sections import LISTS, Rules, Usage
from fleet.models import Deployment, DevKey, Installation, Tenant, UsageSettings, User
from fleet.models.tenants import DEFAULT_TENANT

VERSION = 1
MAX_ENTRIES = 10_000
MAX_ERRORS = 50

_TITLES = [*(section.title for section in LISTS), Usage.title]


class DocumentErrors(Exception):
    """Validation errors by their path in the document, such as `destinations.0.endpoints.1`."""

    def __init__(self) -> None:
        self.found: dict[str, list[str]] = {}

    def add(self, place: str, problem: Any) -> None:
        """`problem` is a sentence, or the lists and mappings of them that REST framework makes."""
        if isinstance(problem, dict):
            for name, inner in problem.items():
                self.add(place if name == "non_field_errors" else f"{place}.{name}", inner)
        elif isinstance(problem, list):
            for inner in problem:
                self.add(place, inner)
        else:
            self.found.setdefault(place, []).append(str(problem))
        if len(self.found) >= MAX_ERRORS:
            raise self

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        try:
            yield
        except ValidationError as error:
            self.add(place, error.detail)

    def check(self) -> None:
        if self.found:
            raise self


@dataclass
class Outcome:
    changes: list[Change] = field(default_factory=list)
    new_keys: list[Entry] = field(default_factory=list)
    unlisted: list[str] = field(default_factory=list)  # what pruning would delete
    warnings: list[str] = field(default_factory=list)


def export() -> dict[str, Any]:
    with transaction.atomic():
        Installation.objects.select_for_update().get()  # no change lands between two sections
        lists = {section.title: section().export() for section in LISTS}
        return {"version": VERSION, **lists, Usage.title: Usage().describe(UsageSettings.current())}


def apply(document: dict[str, Any], *, dry_run: bool, prune: bool) -> Outcome:
    """Applies the document atomically, or raises DocumentErrors. A dry run is rolled back."""
    run = _Apply(document)
    with transaction.atomic():
        with config_transaction() as run.outcome.changes:
            run.save_all()
            run.handle_unlisted(prune)
        if dry_run:
            transaction.set_rollback(True)
            run.outcome.new_keys = []
    return run.outcome


class _Apply:
    def __init__(self, document: dict[str, Any]) -> None:
        self.outcome = Outcome()
        self._document = document
        self._errors = DocumentErrors()
        self._unlisted: list[tuple[str, Any]] = []  # each with the title of its section
        self._implied: set[Any] = set()  # objects that a rule or a key creates by naming them
        self._needed: dict[Any, str] = {}  # objects that a rule refers to, with its path
        self._check_outline()

    def save_all(self) -> None:
        sections = []
        for kind in LISTS:
            if kind is Rules:
                self._errors.check()  # each invalid object would also fail its rules
            if kind.title in self._document:
                sections.append(kind())
                self._save(sections[-1], self._document[kind.title] or [])
        if given := self._document.get(Usage.title):
            with self._errors.at(Usage.title):
                usage = Usage()
                usage.save(None, usage.complete(given))
        self._errors.check()
        self.outcome.warnings = [warning for each in sections for warning in each.warnings()]

    def handle_unlisted(self, prune: bool) -> None:
        self._implied.update(Tenant.objects.filter(name=DEFAULT_TENANT))
        for title, target in reversed(self._unlisted):  # rules go before what they refer to
            if target in self._implied:
                continue
            if not prune:
                self.outcome.unlisted.insert(0, f"{title}: {target}")
            elif place := self._needed.get(_rule_target(target)):
                self._errors.add(place, f"Pruning would delete it: add it to `{title}`.")
            else:
                self._remove(title, target)
        self._errors.check()

    def _remove(self, title: str, target: Any) -> None:
        if isinstance(target, DevKey) and target.rules.exists():  # revoking would delete them
            problem = f"“{target}” has routing rules. Add `routing_rules`, to prune them as well."
            self._errors.add(title, problem)
        try:
            remove(target)
        except InUse as refusal:
            self._errors.add(title, refusal)

    def _check_outline(self) -> None:
        add = self._errors.add
        for title, content in self._document.items():
            if title == "version":
                if not same_value(content, VERSION):
                    add(title, f"This ACE Fleet reads version {VERSION}. Upgrade it.")
            elif title not in _TITLES:
                add(title, f"Unknown section. The sections are: {', '.join(_TITLES)}.")
            elif title == Usage.title or content is None:
                continue
            elif not isinstance(content, list):
                add(title, "Expected a list, in which each entry starts with `- `.")
            elif len(content) > MAX_ENTRIES:
                add(title, f"A section holds at most {MAX_ENTRIES:,} entries.")
        self._errors.check()

    def _save(self, section: Section, listed: list[object]) -> None:
        entries: dict[str, Entry] = {}
        for position, given in enumerate(listed):
            place = f"{section.title}.{position}"
            with self._errors.at(place):
                entries[place] = section.complete(given)
        stored = section.index(list(entries.values()))
        kept: dict[Hashable, Any] = {}
        for place, entry in entries.items():
            with self._errors.at(place):
                identity = section.identity(entry)
                if identity in kept:
                    raise ValidationError("An earlier entry means the same object. Keep one.")
                target = stored.get(identity)
                if target is None or not same_value(entry, section.describe(target)):
                    target = section.save(target, entry)
                kept[identity] = target
                if isinstance(section, Rules):
                    self._note_references(place, target, entry)
                elif isinstance(target, DevKey):
                    self._implied.add(target.tenant)
                elif isinstance(target, User):
                    self._implied.update(target.tenants.all())
        staying = set(kept.values())
        prunable = filter(section.is_prunable, section.stored)
        self._unlisted += [(section.title, t) for t in prunable if t not in staying]
        self.outcome.new_keys += section.new_keys

    def _note_references(self, place: str, rule: Any, entry: Entry) -> None:
        self._implied.update((rule.model_alias, rule.tenant))
        if "endpoint" in entry:
            self._implied.add(rule.destination)
        self._needed[rule.destination] = f"{place}.destination"
        self._needed[rule.dev_key] = f"{place}.dev_key"


def _rule_target(target: Any) -> Any:
    return target.destination if isinstance(target, Deployment) else target
