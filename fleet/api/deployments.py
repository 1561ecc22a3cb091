"""/deployments: the models that the fleet's own workers run."""

from drf_spectacular.utils import extend_schema
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from fleet.api.base import ConfigurationViewSet
from fleet.deployments import actions
from fleet.deployments.resolver import check_now
from fleet.models import Deployment
from fleet.serializers.deployments import (
    CheckSerializer,
    DeploymentSerializer,
    DraftSerializer,
    LogQuerySerializer,
    LogSerializer,
    RestartSerializer,
)
from fleet.serializers.fields import validated


class DeploymentViewSet(ConfigurationViewSet):
    queryset = Deployment.objects.select_related("destination")
    serializer_class = DeploymentSerializer

    @extend_schema(request=DraftSerializer, responses=CheckSerializer)
    @action(detail=False, methods=["post"])
    def check(self, request: Request) -> Response:
        """Whether a deployment would fit, and what would be chosen for it. Stores nothing."""
        draft = validated(DraftSerializer(data=request.data))
        return Response(CheckSerializer(check_now(draft.unsaved())).data)

    @extend_schema(request=None, responses={202: RestartSerializer})
    @action(detail=True, methods=["post"])
    def restart(self, request: Request, pk: str) -> Response:
        """Restarts its engines one at a time, and stops at one that does not come back."""
        return Response({"workers": actions.restart(self.get_object())}, status=202)

    @extend_schema(parameters=[LogQuerySerializer], responses=LogSerializer)
    @action(detail=True)
    def logs(self, request: Request, pk: str) -> Response:
        """The last lines that one replica printed."""
        query = validated(LogQuerySerializer(data=request.query_params))
        deployment, replica = self.get_object(), query.validated_data["replica"]
        lines = actions.log_lines(deployment, replica)
        return Response({"engine": deployment.engine_name(replica), "lines": lines})
