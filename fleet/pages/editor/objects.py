"""The create, edit and delete pages that every kind of object gets."""

from collections.abc import Sequence
from typing import Any, ClassVar

from django.contrib import messages
from django.db import transaction
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, QueryDict
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import URLPattern, path
from django.views import View

from fleet.access.roles import is_open_to_members, open_to_members
from fleet.catalog.publish import config_transaction
from fleet.catalog.removal import InUse, remove
from fleet.pages.editor.form_page import FormPage, Unaccepted, announce, require_accepted
from fleet.pages.editor.rerouting import Routes
from fleet.pages.forms import Form
from fleet.serializers.fields import Strict


class Editor(FormPage):
    """A subclass names its object and inputs. `section` names its list and prefixes its URLs."""

    noun: ClassVar[str]
    objects: ClassVar[QuerySet[Any]]
    template = "editor/form.html"
    in_catalog = True  # False: changes need no publish, and apply even without Redis
    removal_verb = "Delete"
    removal_effect = "This cannot be undone."

    @classmethod
    def urls(cls) -> list[URLPattern]:
        edit, removal = cls.as_view(), Removal.as_view(editor=cls)
        if is_open_to_members(cls):
            open_to_members(removal)
        return [
            path(f"{cls.section}/new/", edit, name=f"{cls.section}-new"),
            path(f"{cls.section}/<int:pk>/", edit, name=f"{cls.section}-edit"),
            path(f"{cls.section}/<int:pk>/delete/", removal, name=f"{cls.section}-delete"),
        ]

    def removal_warnings(self, target: Any) -> list[str]:
        """What else deleting this object would change, apart from where requests go."""
        return []

    def find(self) -> Any:
        return get_object_or_404(self.objects, **self.kwargs) if self.kwargs else None

    def show_again(
        self, typed: QueryDict, errors: dict[str, Any], warnings: Sequence[str] = ()
    ) -> HttpResponse:
        """If the object has been deleted, what was typed goes into the form for a new one."""
        try:
            return super().show_again(typed, errors, warnings)
        except Http404:
            gone = (
                f"This {self.noun} was {self.removal_verb.lower()}d after you opened the page. "
                "The form still has what you typed, and now creates a new one."
            )
            return self.show(None, Form(self.inputs(None), posted=typed), {"": [gone]})

    def saved(self, target: Any, serializer: Strict) -> HttpResponse:
        if target and not serializer.initial_data:
            messages.info(self.request, f"Nothing was edited, so {target} is left as it is.")
            return redirect(self.section)
        done = f"{'Saved' if target else 'Created'} {serializer.instance}."
        announce(self.request, done, self.in_catalog)
        return redirect(self.section) if target else self.created(serializer.instance)

    def created(self, target: Any) -> HttpResponse:
        return redirect(self.section)


class Removal(View):
    """The page tries the deletion and rolls it back, so it describes what would really happen."""

    editor: type[Editor] = Editor

    def setup(self, request: HttpRequest, *args: Any, **route: Any) -> None:
        super().setup(request, *args, **route)
        self._editor = self.editor()
        self._editor.setup(request, *args, **route)

    def get(self, request: HttpRequest, pk: int) -> HttpResponse:
        context = {
            "noun": self.editor.noun,
            "verb": self.editor.removal_verb,
            "effect": self.editor.removal_effect,
            "section": self.editor.section,
            "target": self._editor.find(),
        }
        try:
            with transaction.atomic():
                context["warnings"] = self._remove(self._editor.find())
                transaction.set_rollback(True)
        except InUse as refusal:
            context["refusal"] = str(refusal)
        return render(request, "editor/delete.html", context)

    def post(self, request: HttpRequest, pk: int) -> HttpResponse:
        try:
            with config_transaction(self._editor.keys_touched()):
                target = self._editor.find()
                done = f"{self.editor.removal_verb}d {target}."
                require_accepted(request, self._remove(target))
        except (InUse, Unaccepted):
            return self.get(request, pk)
        except Http404:
            done = f"{self.editor.removal_verb.lower()}d"
            messages.info(request, f"That {self.editor.noun} had already been {done}.")
            return redirect(self.editor.section)
        announce(request, done, self.editor.in_catalog)
        return redirect(self.editor.section)

    def _remove(self, target: Any) -> list[str]:
        keys = self._editor.keys_touched()
        warnings, before = self._editor.removal_warnings(target), Routes(keys)
        remove(target)
        return before.differences(Routes(keys)) + warnings
