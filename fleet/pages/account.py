"""Signing in and out, and changing one's own password."""

from typing import Any

from django.conf import settings
from django.contrib import messages
from django.contrib.auth.forms import AuthenticationForm
from django.contrib.auth.views import LoginView, LogoutView
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views import View

from fleet.access import throttle
from fleet.access.roles import own_account
from fleet.models import User
from fleet.pages import forms
from fleet.serializers.people import PasswordChangeSerializer

PASSWORD_ADVICE = "At least 10 characters, and not a common one."

_INPUTS = (
    forms.Input("current_password", "Current password", kind="secret", required=True),
    forms.Input("new_password", "New password", PASSWORD_ADVICE, "secret", required=True),
)


class ThrottledLogin(AuthenticationForm):
    def clean_username(self) -> str:
        typed: str = self.cleaned_data["username"]
        user = User.named(typed)
        return user.username if user else typed.casefold()  # the throttle must treat both alike

    def clean(self) -> dict[str, Any]:
        assert self.request
        if not {"username", "password"} <= self.cleaned_data.keys():
            return self.cleaned_data  # one is missing, so no password is tried
        throttle.count_attempt(self.request, self.cleaned_data["username"])
        cleaned = super().clean()
        throttle.clear_attempts(self.request, cleaned["username"])
        return cleaned


class SignIn(LoginView):
    template_name = "login.html"
    form_class = ThrottledLogin

    def get_context_data(self, **context: Any) -> dict[str, Any]:
        return super().get_context_data(sso=bool(settings.SSO), **context)

    def form_valid(self, form: AuthenticationForm) -> HttpResponse:
        self.request.session.set_expiry(None)  # an attempt at single sign-on shortens it
        return super().form_valid(form)

    def post(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        try:
            return super().post(request, *args, **kwargs)
        except throttle.TooManyAttempts as refusal:
            unchecked = ThrottledLogin(initial={"username": request.POST.get("username")})
            context = self.get_context_data(form=unchecked, refusal=refusal)
            headers = {"Retry-After": refusal.seconds}
            return self.render_to_response(context, status=429, headers=headers)


@own_account
class SignOut(LogoutView):
    pass


@own_account
class PasswordPage(View):
    def get(self, request: HttpRequest) -> HttpResponse:
        return self._render({})

    def post(self, request: HttpRequest) -> HttpResponse:
        typed = {each.name: request.POST.get(each.name, "") for each in _INPUTS}
        change = PasswordChangeSerializer(data=typed, context={"request": request})
        try:
            if not change.is_valid():
                return self._render(change.errors)
        except throttle.TooManyAttempts as refusal:
            return self._render({"current_password": [refusal]}, status=429)
        change.save()
        messages.success(request, "Your password is changed, and your other logins have ended.")
        return redirect("password")

    def _render(self, errors: Any, status: int = 200) -> HttpResponse:
        """The inputs come back blank, or a password manager would save their encrypted text."""
        context = {"fields": forms.Form(_INPUTS).fields(errors)}
        return render(self.request, "people/password.html", context, status=status)
