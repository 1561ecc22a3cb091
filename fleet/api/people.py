"""/users, /api_tokens and /password: who may operate the fleet."""

from django.db.models import Q
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from fleet.access.roles import own_account
from fleet.api.base import ConfigurationViewSet
from fleet.models import ApiToken, DevKey, User
from fleet.serializers.fields import validated
from fleet.serializers.people import ApiTokenSerializer, PasswordChangeSerializer, UserSerializer


class UserViewSet(ConfigurationViewSet):
    """The people who sign in to the console. Removing one revokes their keys and tokens."""

    queryset = User.objects.prefetch_related("tenants")
    serializer_class = UserSerializer
    in_catalog = False

    def get_object(self) -> User:
        user: User = super().get_object()
        self.in_catalog = user.live_keys.exists()
        return user

    def keys_touched(self) -> Q:
        return DevKey.owned_by(self.kwargs.get("pk"))


class ApiTokenViewSet(ConfigurationViewSet):
    """Tokens for this API. Only their hashes are stored."""

    queryset = ApiToken.objects.select_related("user")
    serializer_class = ApiTokenSerializer
    in_catalog = False


@own_account
class PasswordView(APIView):
    @extend_schema(request=PasswordChangeSerializer, responses={204: None})
    def post(self, request: Request) -> Response:
        """Changes the caller's own password."""
        change = validated(
            PasswordChangeSerializer(data=request.data, context={"request": request})
        )
        change.save()
        return Response(status=204)
