"""The create, edit and delete pages that every kind of object gets."""

from collections.abc import Sequence
from typing import Any, ClassVar

from django.contrib import messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import URLPattern, path
from django.views import View
from rest_framework.serializers import Serializer

from fleet.catalog.publish import NOT_IN_FORCE, config_transaction, publish
from fleet.catalog.removal import InUse, remove
from fleet.pages import forms


def announce(request: HttpRequest, done: str, in_catalog: bool = True) -> None:
    """Publishes the catalog, and tells the user whether their change is in force."""
    if not in_catalog or publish():
        messages.success(request, done)
    else:
        messages.warning(request, NOT_IN_FORCE)


class Editor(View):
    """A subclass names its object and inputs; its REST serializer validates and saves."""

    noun: ClassVar[str]
    section: ClassVar[str]  # the name of its list's URL, and the prefix of its own
    objects: ClassVar[QuerySet[Any]]
    serializer: ClassVar[type[Serializer[Any]]]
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

    def inputs(self, target: Any) -> Sequence[forms.Input]:
        raise NotImplementedError

    def context(self, target: Any) -> dict[str, Any]:
        return {}

    def payload(self, target: Any) -> dict[str, object]:
        return forms.payload(self.inputs(target), self.request.POST)

    def created(self, target: Any) -> HttpResponse:
        return redirect(self.section)

    def get(self, request: HttpRequest, pk: int | None = None) -> HttpResponse:
        target = self._find(pk)
        stored = self.serializer(target).data if target else {}
        return self._render(target, forms.from_stored(self.inputs(target), stored))

    def post(self, request: HttpRequest, pk: int | None = None) -> HttpResponse:
        with config_transaction():
            target = self._find(pk)
            serializer = self.serializer(
                target, self.payload(target), partial=bool(target), context={"request": request}
            )
            if not serializer.is_valid():
                return self.form_invalid(target, serializer.errors)
            serializer.save()
        return self.form_valid(target, serializer)

    def form_invalid(self, target: Any, errors: Any) -> HttpResponse:
        filled = forms.from_posted(self.inputs(target), self.request.POST, errors)
        return self._render(target, filled)

    def form_valid(self, target: Any, serializer: Serializer[Any]) -> HttpResponse:
        """Responds after a successful save. `target` is None if the object is new."""
        saved = serializer.instance
        announce(self.request, f"{'Saved' if target else 'Created'} {saved}.", self.in_catalog)
        return redirect(self.section) if target else self.created(saved)

    def _find(self, pk: int | None) -> Any:
        return None if pk is None else get_object_or_404(self.objects, pk=pk)

    def _render(self, target: Any, fields: list[forms.BoundInput]) -> HttpResponse:
        context = {"editor": self, "section": self.section, "target": target, "fields": fields}
        return render(self.request, self.template, context | self.context(target))


class Removal(View):
    editor: type[Editor] = Editor

    def get(self, request: HttpRequest, pk: int, refusal: str = "") -> HttpResponse:
        context = {
            "noun": self.editor.noun,
            "verb": self.editor.removal_verb,
            "effect": self.editor.removal_effect,
            "section": self.editor.section,
            "target": get_object_or_404(self.editor.objects, pk=pk),
            "refusal": refusal,
        }
        return render(request, "editor/delete.html", context)

    def post(self, request: HttpRequest, pk: int) -> HttpResponse:
        try:
            with config_transaction():
                target = get_object_or_404(self.editor.objects, pk=pk)
                done = f"{self.editor.removal_verb}d {target}."
                remove(target)
        except InUse as refusal:
            return self.get(request, pk, str(refusal))
        announce(request, done, self.editor.in_catalog)
        return redirect(self.editor.section)
