"""Users, API tokens and password changes."""

from collections.abc import Sequence
from typing import Any

from django.contrib.auth import update_session_auth_hash
from django.contrib.auth.password_validation import validate_password
from django.contrib.auth.validators import UnicodeUsernameValidator
from rest_framework import serializers

from fleet.access import throttle
from fleet.catalog.publish import config_transaction
from fleet.catalog.removal import LAST_ADMIN
from fleet.models import ApiToken, DevKey, Role, Tenant, User
from fleet.serializers.fields import Choice, Distinct, Name, Strict, unique_name
from fleet.serializers.warnings import listed

MAX_TENANTS = 1000
NO_PASSWORD = "“{}” signs in through the identity provider, and has no password here."


class Password(serializers.CharField):
    def __init__(self, **options: Any) -> None:
        super().__init__(max_length=1024, trim_whitespace=False, write_only=True, **options)


class UserSerializer(Strict):
    id = serializers.IntegerField(read_only=True)
    username = Name(max_length=150, validators=[UnicodeUsernameValidator()])
    role = Choice(Role.values)
    tenants = Distinct(
        source="tenant_names",
        child=Name(),
        max_length=MAX_TENANTS,
        required=False,
        help_text="In which a member may make keys. Leaving one revokes their keys in it.",
    )
    password = Password(validators=[validate_password])
    issuer = serializers.CharField(read_only=True, help_text="Empty for a local account.")
    subject = serializers.CharField(read_only=True, help_text="Their id at the issuer.")
    last_login = serializers.DateTimeField(read_only=True, allow_null=True)
    created_at = serializers.DateTimeField(source="date_joined", read_only=True)

    _keys_before: Sequence[DevKey] = ()

    def validate_username(self, typed: str) -> str:
        username = User.normalize_username(typed)  # as the login page does
        if self.instance and username != self.instance.username:
            raise serializers.ValidationError("The audit log knows a user by name. Create another.")
        if not self.instance and User.named(username):
            raise serializers.ValidationError("Another user has this name.")
        return str(Name(max_length=150).run_validation(username))  # normalizing can lengthen it

    def validate_role(self, role: str) -> str:
        if self.instance and self.instance.is_last_admin and role != Role.ADMIN:
            raise serializers.ValidationError(LAST_ADMIN.format(self.instance))
        return role

    def validate_password(self, password: str) -> str:
        if self.instance and self.instance.issuer:
            raise serializers.ValidationError(NO_PASSWORD.format(self.instance))
        return password

    def find_warnings(self, saved: User) -> list[str]:
        found, changed = [], self.validated_data.keys() & {"role", "tenant_names"}
        tokens = saved.tokens.all() if saved.is_member else saved.tokens.filter(role=Role.ADMIN)
        if "role" in changed and not saved.can_edit and tokens:
            effect = "stop working" if saved.is_member else "become read-only as well"
            found.append(f"Their API tokens {effect}: {listed(tokens)}.")
        kept = set(saved.live_keys)
        if revoked := [key for key in self._keys_before if key not in kept]:
            found.append(f"This revokes their keys in the tenants they leave: {listed(revoked)}.")
        if changed and saved.is_member and not saved.tenant_names:
            found.append("A member who is in no tenant cannot make a key.")
        if changed and saved.issuer:
            found.append("Their next sign-in sets the role and tenants from their groups again.")
        return found

    def create(self, validated_data: dict[str, Any]) -> Any:
        return self.update(User(), validated_data)

    def update(self, instance: User, validated_data: dict[str, Any]) -> Any:
        if password := validated_data.pop("password", None):
            instance.set_password(password)
        tenants = validated_data.pop("tenant_names", None)
        super().update(instance, validated_data)
        if tenants is not None:
            self._keys_before = list(instance.live_keys)
            instance.set_tenants([Tenant.named(name) for name in tenants])
        return instance


class ApiTokenSerializer(Strict):
    id = serializers.IntegerField(read_only=True)
    name = unique_name(ApiToken)
    role = Choice([Role.ADMIN.value, Role.READ_ONLY.value])
    token = serializers.CharField(
        source="secret", read_only=True, allow_null=True, help_text="Only in the reply to POST."
    )
    hint = serializers.CharField(read_only=True)
    user = serializers.CharField(read_only=True, help_text="Who created it. It ends with them.")
    created_at = serializers.DateTimeField(read_only=True)

    def validate_role(self, role: str) -> str:
        if self.instance and role != self.instance.role:
            raise serializers.ValidationError("A token keeps its role. Create another.")
        return role

    def create(self, validated_data: dict[str, Any]) -> ApiToken:
        return ApiToken.issue(user=self.context["request"].user, **validated_data)


class PasswordChangeSerializer(Strict):
    """Validate it outside a transaction, or a wrong guess would be rolled back and not count."""

    current_password = Password()
    new_password = Password(validators=[validate_password])

    def validate_current_password(self, password: str) -> str:
        request = self.context["request"]
        if request.user.issuer:
            raise serializers.ValidationError(NO_PASSWORD.format(request.user))
        throttle.count_attempt(request, request.user.username)
        if not request.user.check_password(password):
            raise serializers.ValidationError("That is not your password.")
        throttle.clear_attempts(request, request.user.username)
        return password

    def create(self, validated_data: dict[str, Any]) -> Any:
        """Sets the password, and ends the user's other sessions."""
        request = self.context["request"]
        request.user.set_password(validated_data["new_password"])
        with config_transaction():
            request.user.save(update_fields=["password"])
        if not getattr(request, "auth", None):
            update_session_auth_hash(request, request.user)
        return request.user
