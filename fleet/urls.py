"""Every path that the control plane serves."""

from django.urls import include, path

urlpatterns = [
    path("api/v1/", include("fleet.api.urls")),
    path("", include("fleet.pages.urls")),
]
