"""/destinations: groups of endpoints that serve the same model."""

from fleet.api.base import ConfigurationViewSet
from fleet.models import Destination
from fleet.serializers.destinations import DestinationSerializer


class DestinationViewSet(ConfigurationViewSet):
    queryset = Destination.objects.select_related("deployment")
    serializer_class = DestinationSerializer
