"""Walks the URLconf and the sockets as stranger, dev key, two members, viewer and admin."""

import json
import re

import pytest
from django.http import HttpResponse
from django.test import modify_settings
from django.urls import URLResolver, get_resolver, resolve
from django.utils.deprecation import MiddlewareMixin
from django.utils.regex_helper import normalize
from rest_framework.exceptions import APIException
from rest_framework.views import APIView
from websockets.exceptions import InvalidStatus

from fleet.asgi import application
from fleet.live.consumer import UnknownSocket
from tests.fleet.access.audiences import MEMBERS_TOO, NO_MEMBERS, OWN_ACCOUNT, PUBLIC
from tests.fleet.access.test_websocket_auth import cookie, socket
from tests.fleet.control import TOKEN
from tests.fleet.people import add_user, client, sign_in

UNSAFE = ("POST", "PUT", "PATCH", "DELETE")
NOBODY = ("stranger", "dev key", "member's token")
ADMITTED = 299


def routes(patterns, prefix="/"):
    """A path for each route, with the view that it should reach."""
    for each in patterns:
        [(template, names), *_] = normalize(each.pattern.regex.pattern)
        path = prefix + template % dict.fromkeys(names, "1")
        if isinstance(each, URLResolver):
            yield from routes(each.url_patterns, path)
        else:
            yield path, each.callback


ROUTES = dict(routes(get_resolver().url_patterns))
SOCKETS = [
    path
    for path, view in routes(application.application_mapping["websocket"].routes)
    if view.consumer_class is not UnknownSocket
]


class Admitted(APIException):
    status_code = ADMITTED


class StopPages(MiddlewareMixin):
    def process_view(self, request, view, *route):
        return None if hasattr(view, "cls") else HttpResponse(status=ADMITTED)


@pytest.fixture
def harmless(monkeypatch):
    """Stops a request after every guard, and before its view."""
    guards = APIView.initial

    def initial(view, request, *args, **kwargs):
        guards(view, request, *args, **kwargs)
        raise Admitted

    monkeypatch.setattr(APIView, "initial", initial)
    with modify_settings(MIDDLEWARE={"append": f"{__name__}.StopPages"}):
        yield


@pytest.fixture
def callers(api, server):
    host = f"127.0.0.1:{server.port}"
    add_user(api, "viewer", "read_only")
    add_user(api, "member", "member", tenants=["research"])
    demoted = add_user(api, "other-member", "admin", tenants=["shop"])
    names = ("viewer", "member", "other-member", "admin")
    browsers = {name: sign_in(name, host=host) for name in names}
    earlier = browsers["other-member"].post("/api/v1/api_tokens", {"name": "m"}, "application/json")
    api.patch(demoted, role="member")
    for browser in browsers.values():
        browser.handler._middleware_chain = None  # to be built again, with `StopPages`
    return browsers | {
        "stranger": client(host),
        "dev key": client(host, api.create("dev_keys", name="k")["key"]),
        "member's token": client(host, earlier.json()["token"]),
        "viewer's token": client(host, api.create("api_tokens", name="t")["token"]),
        "admin's token": client(host, TOKEN),
    }


def methods(view):
    """Those that a view serves. Nothing tells them for a plain function, as many pages are."""
    handler = getattr(view, "cls", None) or getattr(view, "view_class", None)
    if handler is None:
        return ["GET", "POST"]
    served = getattr(view, "actions", None) or dir(handler)
    return [method for method in ("GET", *UNSAFE) if method.lower() in served]


def expected(caller, path, method):
    is_api = path.startswith("/api/")
    if path in PUBLIC:
        return "admitted"
    if caller in NOBODY or ("token" in caller and not is_api):
        return "401" if is_api else "login"
    if "member" in caller:
        return "admitted" if path in MEMBERS_TOO | OWN_ACCOUNT else "403"
    if method == "GET" or "admin" in caller or (caller == "viewer" and path in OWN_ACCOUNT):
        return "admitted"
    return "403"


def outcome(reply):
    if reply.status_code == 302 and reply.url.startswith("/login/?next="):
        return "login"
    return str(reply.status_code) if reply.status_code in (401, 403, 500) else "admitted"


def test_the_walk_reaches_every_view():
    assert {"/", "/people/1/delete/", "/api/v1/dev_keys/1", "/api/v1/cache/flush"} <= ROUTES.keys()
    assert len(ROUTES) == len(list(routes(get_resolver().url_patterns)))
    assert [path for path, view in ROUTES.items() if resolve(path).func is not view] == []


def test_every_route_and_socket_declares_who_may_see_it():
    declared = [*PUBLIC, *OWN_ACCOUNT, *MEMBERS_TOO, *NO_MEMBERS]
    assert sorted(declared) == sorted([*ROUTES, *SOCKETS]), "List each once, in audiences.py."


def test_each_caller_gets_what_their_role_allows(callers, harmless):
    wrong = [
        (name, method, path, got)
        for name, caller in callers.items()
        for path, view in ROUTES.items()
        for method in methods(view)
        if (got := outcome(caller.generic(method, path))) != expected(name, path, method)
    ]
    assert wrong == []


def test_a_login_changes_nothing_without_the_csrf_token(callers, harmless):
    browser = callers["admin"]
    browser.handler.enforce_csrf_checks = True
    replies = {
        (method, path): browser.generic(method, path)
        for path, view in ROUTES.items()
        for method in methods(view)
        if method in UNSAFE
    }
    assert [call for call, reply in replies.items() if reply.status_code != 403] == []
    browser.cookies["csrftoken"] = token = "t" * 32
    proof = {"X-CSRFToken": token}
    assert browser.generic("POST", "/api/v1/model_aliases", headers=proof).status_code == ADMITTED
    elsewhere = proof | {"Origin": "https://example.net"}
    assert browser.generic("POST", "/api/v1/model_aliases", headers=elsewhere).status_code == 403


def test_every_reply_forbids_foreign_code_and_framing(callers):
    for name in ("stranger", "member", "admin"):
        for path in ROUTES:
            reply = callers[name].get(path)
            assert reply.status_code < 500, path
            policy = reply["Content-Security-Policy"]
            assert policy.startswith("default-src 'self';"), path
            assert ("frame-ancestors 'none'" in policy, "unsafe" in policy) == (True, False), path
            assert reply["X-Content-Type-Options"] == "nosniff", path


def test_the_paths_in_front_of_django(server, callers):
    for name, caller in callers.items():
        proof = {"Authorization": caller.defaults.get("HTTP_AUTHORIZATION", "")}
        statuses = [server.get(path, proof).status for path in ("/healthz", "/readyz", "/metrics")]
        assert statuses == [200, 200, 200 if "token" in name and name not in NOBODY else 401], name


def test_a_viewer_is_shown_no_control_that_would_be_refused(api, callers):
    api.create("routing_rules", model_alias="a", destination="d", endpoint="127.0.0.1:9001")
    api.create("deployments", name="hosted", model="m")
    offered = []
    for path in (path for path in ROUTES if not path.startswith("/api/")):
        if re.search(r"/(new|delete|rotate)/$|^/(login|password)/$", path):
            continue  # reached only by such a control, or meant for all
        page = callers["viewer"].get(path).text.partition("<main")[2]
        page = re.sub(r"<fieldset[^>]* disabled.*?</fieldset>", "", page, flags=re.DOTALL)
        links = re.findall(r'href="([^"]*/(?:new|delete|rotate)/)[?"]', page)
        forms = re.findall(r'<form[^>]*(?:method="post"|hx-post).*?</form>', page, re.DOTALL)
        controls = [
            control
            for form in forms
            for control in re.findall(r'<button[^>]*>|<input[^>]*role="switch"[^>]*>', form)
            if " disabled" not in control
        ]
        offered += [(path, each) for each in links + controls]
    assert offered == []


def test_each_socket_admits_admins_and_viewers_and_nobody_else(server, callers):
    for path in SOCKETS:
        for name, caller in callers.items():
            proof = {"Authorization": caller.defaults.get("HTTP_AUTHORIZATION", "")}
            if "ace_session" in caller.cookies:
                proof = {"Cookie": cookie(caller)}
            if name in NOBODY or "member" in name:
                with pytest.raises(InvalidStatus, match="403"):
                    socket(server, server.url, path, **proof).close()
            else:
                with socket(server, server.url, path, **proof) as admitted:
                    assert json.loads(admitted.recv(30)), name
