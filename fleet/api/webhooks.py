"""/webhooks: where the fleet's events are announced."""

from drf_spectacular.utils import extend_schema
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from fleet.api.base import ConfigurationViewSet
from fleet.models import Webhook
from fleet.serializers.webhooks import DeliverySerializer, WebhookSerializer
from fleet.webhooks.delivery import send_test


class WebhookViewSet(ConfigurationViewSet):
    queryset = Webhook.objects.all()
    serializer_class = WebhookSerializer
    in_catalog = False

    @extend_schema(request=None, responses=DeliverySerializer)
    @action(detail=True, methods=["post"])
    def test(self, request: Request, pk: str) -> Response:
        """Sends a test message now, and says how that went."""
        return Response(send_test(self.get_object()))
