"""/tenants: the teams whose keys share a cache, limits and a budget."""

from fleet.api.base import ConfigurationViewSet
from fleet.models import Tenant
from fleet.serializers.tenants import TenantSerializer


class TenantViewSet(ConfigurationViewSet):
    queryset = Tenant.objects.prefetch_related("allowed__alias")
    serializer_class = TenantSerializer
