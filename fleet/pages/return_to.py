"""A form that was opened with `?back=PATH` returns there, and not to its own list."""

from django.http import HttpRequest, HttpResponse
from django.utils.deprecation import MiddlewareMixin
from django.utils.encoding import iri_to_uri
from django.utils.http import url_has_allowed_host_and_scheme


def back_path(request: HttpRequest) -> str:
    """The page to return to. Empty if none is named, or it is not one of the console's."""
    path = request.GET.get("back", "")
    is_ours = path.startswith("/") and url_has_allowed_host_and_scheme(path, allowed_hosts=None)
    return iri_to_uri(path) if is_ours else ""


class ReturnTo(MiddlewareMixin):
    def process_response(self, request: HttpRequest, response: HttpResponse) -> HttpResponse:
        saved = request.method == "POST" and response.status_code == 302
        if saved and back_path(request) and request.user.is_authenticated:
            response["Location"] = back_path(request)
        return response
