"""Tells an open page whether control still hears from the fleet."""

from django.http import HttpRequest, JsonResponse
from django.views.decorators.cache import never_cache

from fleet.access.roles import open_to_members
from fleet.endpoints.status import Presence


@open_to_members
@never_cache
def check(request: HttpRequest) -> JsonResponse:
    return JsonResponse({"redis": Presence.now().known})
