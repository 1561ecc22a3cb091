"""The browsable reference of the REST API."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from fleet.access.browser_policy import CONTENT_SECURITY_POLICY


def reference(request: HttpRequest) -> HttpResponse:
    response = render(request, "people/reference.html", {"section": "reference"})
    # Swagger UI's style sheet holds its own icons.
    response["Content-Security-Policy"] = f"{CONTENT_SECURITY_POLICY}; img-src 'self' data:"
    return response
