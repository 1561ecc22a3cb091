"""/model_aliases and /routing_rules: which destination serves each name that clients ask for."""

from fleet.api.base import ConfigurationViewSet
from fleet.models import ModelAlias, RoutingRule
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
