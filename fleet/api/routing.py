"""/destinations, /model_aliases and /routing_rules: where each model name is routed."""

from fleet.api.base import ConfigurationViewSet
from fleet.models import Destination, ModelAlias, RoutingRule
from fleet.serializers.destinations import DestinationSerializer
from fleet.serializers.routing import (
    AliasSerializer,
    RuleSerializer,
)


class AliasViewSet(ConfigurationViewSet):
    queryset = ModelAlias.objects.all()
    serializer_class = AliasSerializer


class RuleViewSet(ConfigurationViewSet):
    queryset = RoutingRule.objects.select_related("model_alias", "destination", "tenant")
    serializer_class = RuleSerializer


class DestinationViewSet(ConfigurationViewSet):
    queryset = Destination.objects.select_related("deployment")
    serializer_class = DestinationSerializer
