"""The create, edit and delete pages that every kind of object gets."""

from typing import Any, ClassVar

from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import URLPattern, path
from django.views import View

from fleet.catalog.publish import config_transaction
from fleet.catalog.removal import InUse, remove
from fleet.pages.editor.form_page import FormPage, Unaccepted, announce, require_accepted
from fleet.pages.editor.rerouting import Routes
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
        return [
            path(f"{cls.section}/new/", edit, name=f"{cls.section}-new"),
            path(f"{cls.section}/<int:pk>/", edit, name=f"{cls.section}-edit"),
            path(f"{cls.section}/<int:pk>/delete/", removal, name=f"{cls.section}-delete"),
        ]

    @classmethod
    def removal_warnings(cls, target: Any) -> list[str]:
        """What else deleting this object would change, apart from where requests go."""
        return []

    def find(self) -> Any:
        return get_object_or_404(self.objects, **self.kwargs) if self.kwargs else None

    def saved(self, target: Any, serializer: Strict) -> HttpResponse:
        done = f"{'Saved' if target else 'Created'} {serializer.instance}."
        announce(self.request, done, self.in_catalog)
        return redirect(self.section) if target else self.created(serializer.instance)

    def created(self, target: Any) -> HttpResponse:
        return redirect(self.section)


class Removal(View):
    """The page tries the deletion and rolls it back, so it describes what would really happen."""

    editor: type[Editor] = Editor

    def get(self, request: HttpRequest, pk: int) -> HttpResponse:
        context = {
            "noun": self.editor.noun,
            "verb": self.editor.removal_verb,
            "effect": self.editor.removal_effect,
            "section": self.editor.section,
            "target": self._find(pk),
        }
        try:
            with transaction.atomic():
                context["warnings"] = self._remove(self._find(pk))
                transaction.set_rollback(True)
        except InUse as refusal:
            context["refusal"] = str(refusal)
        return render(request, "editor/delete.html", context)

    def post(self, request: HttpRequest, pk: int) -> HttpResponse:
        try:
            with config_transaction():
                target = self._find(pk)
                done = f"{self.editor.removal_verb}d {target}."
                require_accepted(request, self._remove(target))
        except (InUse, Unaccepted):
            return self.get(request, pk)
        announce(request, done, self.editor.in_catalog)
        return redirect(self.editor.section)

    def _find(self, pk: int) -> Any:
        return get_object_or_404(self.editor.objects, pk=pk)

    def _remove(self, target: Any) -> list[str]:
        warnings, before = self.editor.removal_warnings(target), Routes.now()
        remove(target)
        return before.differences(Routes.now()) + warnings
