"""A page whose form saves through a REST serializer, once its warnings have been accepted."""

from collections.abc import Sequence
from typing import Any, ClassVar

from django.contrib import messages
from django.db.models import Q
from django.http import Http404, HttpRequest, HttpResponse, QueryDict
from django.shortcuts import render
from django.views import View
from rest_framework.exceptions import APIException, ValidationError

from fleet.catalog.publish import NOT_IN_FORCE, config_transaction, publish
from fleet.models.keys import EVERY_KEY
from fleet.pages.editor.drafts import take_draft
from fleet.pages.editor.rerouting import Routes
from fleet.pages.forms import Form, Input
from fleet.serializers.fields import Strict, validated

_LOGIN_ENDED = "Your login had ended when you sent this form. Check it, and send it again."


def announce(request: HttpRequest, done: str, in_catalog: bool = True) -> None:
    """Publishes the catalog, and tells the user whether their change is in force."""
    if not in_catalog or publish():
        messages.success(request, done)
    else:
        messages.warning(request, NOT_IN_FORCE)


class Unaccepted(Exception):
    """Rolls back a change that has a warning which its page did not show."""

    def __init__(self, warnings: list[str]) -> None:
        self.warnings = warnings


def require_accepted(request: HttpRequest, warnings: list[str]) -> None:
    """A page posts the warnings that it shows, as `accepted`."""
    if set(warnings) - set(request.POST.getlist("accepted")):
        raise Unaccepted(warnings)


class FormPage(View):
    """In each method, `target` is the object that the form edits, or None if it creates one."""

    section: ClassVar[str]
    serializer: ClassVar[type[Strict]]
    template: str
    keeps_drafts = True  # see `KeepDrafts`

    def find(self) -> Any:
        return None

    def serializer_class(self) -> type[Strict]:
        return self.serializer

    def inputs(self, target: Any) -> Sequence[Input]:
        raise NotImplementedError

    def context(self, target: Any) -> dict[str, Any]:
        return {}

    def payload(self, target: Any, form: Form) -> dict[str, object]:
        return form.payload(defaults=target and type(target)())

    def warnings(self, target: Any, change: dict[str, Any]) -> list[str]:
        """What a valid change would do that the user may not expect. No lock is held yet."""
        return []

    def saved(self, target: Any, serializer: Strict) -> HttpResponse:
        raise NotImplementedError

    def keys_touched(self) -> Q:
        """The dev keys that saving can change or reroute."""
        return EVERY_KEY

    def get(self, request: HttpRequest, **route: Any) -> HttpResponse:
        if draft := take_draft(request):
            return self.show_again(draft, {"": [_LOGIN_ENDED]})
        target = self.find()
        return self.show(target, self._form(target, None if target else request.GET), {})

    def post(self, request: HttpRequest, **route: Any) -> HttpResponse:
        try:
            return self.saved(*self._save())
        except Unaccepted as stop:
            return self.show_again(request.POST, {}, stop.warnings)
        except APIException as error:
            by_field = isinstance(error.detail, dict)
            errors: Any = error.detail if by_field else {"": [error.detail]}
            return self.show_again(request.POST, errors)
        except Http404:
            return self.show_again(request.POST, {})

    def _save(self) -> tuple[Any, Strict]:
        target, serializer = self._validate()
        warnings = self.warnings(target, serializer.validated_data)
        keys = self.keys_touched()
        with config_transaction(keys):
            target, serializer = self._validate()  # again, now that nothing else can change
            before = Routes(keys)
            saved = serializer.save()
            warnings += serializer.find_warnings(saved) + before.differences(Routes(keys))
            require_accepted(self.request, warnings)
        return target, serializer

    def _validate(self) -> tuple[Any, Strict]:
        target = self.find()
        form = self._form(target, self.request.POST)
        if errors := form.errors():
            raise ValidationError(errors)
        context = {"request": self.request, "create_only": True}
        body = self.payload(target, form)
        return target, validated(
            self.serializer_class()(target, body, partial=bool(target), context=context)
        )

    def _form(self, target: Any, typed: QueryDict | None) -> Form:
        stored = self.serializer(target).data if target else None
        return Form(self.inputs(target), stored, typed, target)

    def show_again(
        self, typed: QueryDict, errors: dict[str, Any], warnings: Sequence[str] = ()
    ) -> HttpResponse:
        """The page will now carry what is stored, so it must show any conflict with that."""
        target = self.find()
        form = self._form(target, typed)
        return self.show(target, form, errors | form.errors(), warnings)

    def show(
        self, target: Any, form: Form, errors: dict[str, Any], warnings: Sequence[str] = ()
    ) -> HttpResponse:
        context = {
            "editor": self,
            "section": self.section,
            "target": target,
            "form": form,
            "fields": form.fields(errors),
            "errors": form.other_errors(errors),
            "warnings": warnings,
        }
        return render(self.request, self.template, context | self.context(target))
