"""/dev_keys and /dev_key/skills: who may send requests, and what the cache does for them."""

from functools import partial

from django.db.models import Q, QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from fleet.access.roles import open_to_members
from fleet.access.visibility import visible_to
from fleet.api.base import ConfigurationViewSet, published
from fleet.catalog.publish import config_transaction
from fleet.models import DevKey
from fleet.serializers.fields import validated
from fleet.serializers.keys import DevKeySerializer, KeyChoice, SkillsChange, SkillsSerializer
from fleet.serializers.member_keys import key_serializer_for


@open_to_members
class DevKeyViewSet(ConfigurationViewSet):
    queryset = DevKey.unrevoked()
    serializer_class = DevKeySerializer

    def get_queryset(self) -> QuerySet[DevKey]:
        return visible_to(self.request.user).keys()

    def get_serializer_class(self) -> type[DevKeySerializer]:
        return key_serializer_for(self.request.user)

    def keys_touched(self) -> Q:
        return DevKey.only(self.kwargs.get("pk"))

    @open_to_members
    @extend_schema(request=None)
    @action(["post"], detail=True)
    def rotate(self, request: Request, pk: str) -> Response:
        """Replaces the secret at once. Only this reply holds the new one, as `key`."""
        with config_transaction(self.keys_touched()):
            key = self.get_object()
            key.rotate()
        return published(Response(DevKeySerializer(key).data))


@open_to_members
class SkillsView(APIView):
    serializer_class = SkillsChange

    @extend_schema(parameters=[KeyChoice])
    def get(self, request: Request) -> Response:
        asked = {"dev_key": request.query_params.get("dev_key")}
        choice = validated(KeyChoice(data=asked, context={"request": request}))
        return _skills(choice.validated_data["dev_key"])

    def post(self, request: Request) -> Response:
        read = partial(SkillsChange, data=request.data, context={"request": request})
        chosen = validated(read()).validated_data["dev_key"]
        with config_transaction(DevKey.only(chosen.pk)):
            change = validated(read())  # again, now under the lock
            key = change.update(change.validated_data["dev_key"], change.validated_data["skills"])
        return published(_skills(key))


def _skills(key: DevKey) -> Response:
    return Response({"dev_key": key.pk, "skills": SkillsSerializer(key).data})
