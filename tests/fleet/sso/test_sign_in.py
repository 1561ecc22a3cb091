"""Signing in through a real OpenID Connect provider: who gets which account, and who gets none."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl, urlsplit

import pytest
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from django.test import override_settings
from joserfc.jwk import RSAKey

from fleet.maintenance.passwords import Refused, set_password
from fleet.models import User
from fleet.sso import provider as flow
from tests.fleet.control import PASSWORD, catalog
from tests.fleet.people import add_user, client, sign_in, signed_out
from tests.fleet.sso.conftest import configured

DISCOVERY = "/.well-known/openid-configuration"


def attempt(provider, subject, start="/login/sso/", **claims):
    """A browser that went through single sign-on, with the last `reply` that it got."""
    provider.knows(subject, **{"preferred_username": subject} | claims)
    browser = client()
    browser.reply = browser.get(start)
    if browser.reply.status_code == 302:
        browser.reply = browser.get(provider.authorize(browser.reply.url, subject))
    return browser


def accounts(api):
    return {each["username"]: (each["role"], each["tenants"]) for each in api.list("users")[1:]}


def new_key(browser, tenant):
    body = {"name": tenant, "tenant": tenant}
    return browser.post("/api/v1/dev_keys", body, "application/json").json()


def test_groups_give_the_role_and_the_tenants(provider, api):
    for subject, groups in {
        "ada": ["ml", "web", "unmapped"],
        "bob": "web",
        "eve": ["root", "finance", "ml"],
        "kim": ["finance"],
    }.items():
        assert not signed_out(attempt(provider, subject, groups=groups))
    assert accounts(api) == {
        "ada": ("member", ["research", "shop"]),
        "bob": ("member", ["shop"]),
        "eve": ("admin", ["research"]),
        "kim": ("read_only", []),
    }
    entry = api.list("audit_log?name=bob")[0]
    assert (entry["via"], entry["after"]["tenants"]) == ("sso", ["shop"])


@pytest.mark.parametrize("claims", [{}, {"groups": ["ML", "<b>sales</b>"]}, {"groups": [None, {}]}])
def test_someone_in_no_mapped_group_gets_no_account(provider, api, claims):
    browser = attempt(provider, "ada", **claims)
    assert (browser.reply.status_code, "no group" in browser.reply.text) == (403, True)
    assert "<b>sales" not in browser.reply.text
    assert (signed_out(browser), accounts(api)) == (True, {})


def test_an_account_is_found_by_issuer_and_subject_and_never_by_name(provider, api):
    add_user(api, "Ada", "admin")
    User.objects.create(username="elsewhere", role="admin", issuer="https://other", subject="1")
    attempt(provider, "1", preferred_username="ada", groups=["ml"])
    attempt(provider, "2", preferred_username="ada", groups=["web"])
    attempt(provider, "1", preferred_username="renamed", groups=["ml"])
    User.objects.filter(username="admin").update(username="root")
    attempt(provider, "3", preferred_username="admin", groups=["ml"])
    attempt(provider, "4", preferred_username=" ", email="Zoë O'Neil@x.io", groups=["ml"])
    assert accounts(api) == {
        "Ada": ("admin", []),
        "elsewhere": ("admin", []),
        "ada-2": ("member", ["research"]),
        "ada-3": ("member", ["shop"]),
        "admin-2": ("member", ["research"]),
        "Zoë-O-Neil@x.io": ("member", ["research"]),
    }


def test_the_next_sign_in_ends_the_keys_of_a_lost_tenant(provider, api):
    first = attempt(provider, "ada", groups=["ml", "web"])
    new_key(first, "research"), new_key(first, "shop")
    attempt(provider, "ada", groups=["web"])
    assert [key.name for key in catalog().keys] == ["shop"]
    assert list(new_key(first, "research")) == ["tenant"]
    attempt(provider, "ada", groups=[])
    assert (catalog().keys, accounts(api), signed_out(first)) == ((), {}, True)


def test_an_admin_who_lost_the_group_loses_logins_and_tokens_with_it(provider, api):
    first = attempt(provider, "ada", groups=["root", "ml"])
    token = first.post("/api/v1/api_tokens", {"name": "t"}, "application/json").json()["token"]
    attempt(provider, "ada", groups=["ml"])
    assert first.get("/people/").status_code == 403
    assert (api.call("GET", "dev_keys", token=token).status, len(catalog().token_digests)) == (
        401,
        1,
    )


def test_a_removed_person_who_is_still_in_a_group_starts_afresh(provider, api):
    first = attempt(provider, "ada", groups=["ml"])
    new_key(first, "research")
    assert api.call("DELETE", f"users/{api.list('users')[1]['id']}").status == 204
    assert (catalog().keys, signed_out(first)) == ((), True)
    assert attempt(provider, "ada", groups=["ml"]).get("/api/v1/dev_keys").json()["results"] == []


def test_such_an_account_has_no_password_and_is_not_the_admin_who_must_stay(provider, api):
    attempt(provider, "ada", groups=["root"])
    local, ada = (f"users/{each['id']}" for each in api.list("users"))
    assert list(api.call("PATCH", ada, {"password": PASSWORD}).body) == ["password"]
    with pytest.raises(Refused, match="identity provider"):
        set_password("ada", PASSWORD)
    assert api.call("DELETE", local).status == 409


def test_groups_may_come_from_userinfo_alone(provider, api):
    provider.id_token = {"groups": None}
    new_key(attempt(provider, "ada", groups=["ml"]), "research")
    for userinfo in (("down", 500), ({"sub": "bob", "groups": ["root"]}, 200)):
        provider.replies["/userinfo"] = userinfo
        assert signed_out(attempt(provider, "ada", groups=["ml"]))
    provider.reset()
    too_many = attempt(provider, "ada", _claim_names={"groups": "src1"})
    assert "more groups" in too_many.reply.text
    assert (accounts(api), len(catalog().keys)) == ({"ada": ("member", ["research"])}, 1)


@pytest.mark.parametrize(
    ("claim", "claims"),
    [
        ("realm_access.roles", {"realm_access": {"roles": ["ml"]}}),
        ("https://example.com/groups", {"https://example.com/groups": ["ml"]}),
    ],
)
def test_another_claim_may_hold_the_groups(provider, api, claim, claims):
    chosen = {"ACE_OIDC_GROUPS_CLAIM": claim, "ACE_OIDC_ISSUER": provider.url + "/"}
    with configured(provider.environment | chosen):
        attempt(provider, "ada", groups=["root"], **claims)
    assert accounts(api) == {"ada": ("member", ["research"])}


def test_an_id_token_that_is_not_for_this_sign_in_is_refused(provider, api):
    for wrong in (
        {"iss": "https://other.example"},
        {"aud": "another client"},
        {"nonce": "another"},
        {"nonce": None},
        {"exp": int(time.time()) - 600},
        {"sub": ""},
    ):
        provider.id_token = wrong
        browser = attempt(provider, "ada", groups=["root"])
        assert (browser.reply.status_code in (400, 502), signed_out(browser)) == (True, True), wrong
    provider.id_token, provider.signing_key = {}, RSAKey.generate_key(2048)
    assert signed_out(attempt(provider, "ada", groups=["root"]))
    assert accounts(api) == {}


def test_a_code_works_once_in_the_browser_that_asked_with_pkce(provider):
    provider.knows("ada", groups=["ml"])
    browser, other = client(), client()
    asking = browser.get("/login/sso/").url
    back = provider.authorize(asking, "ada")
    assert (other.get(back).status_code, signed_out(other)) == (400, True)
    assert browser.get(back).url == "/"
    challenge = create_s256_code_challenge(provider.token_request["code_verifier"])
    assert dict(parse_qsl(urlsplit(asking).query))["code_challenge"] == challenge
    assert browser.get(back).status_code == 400
    assert 11 * 3600 < browser.session.get_expiry_age() <= 12 * 3600


def test_it_returns_only_to_a_page_of_the_console(provider):
    for asked, got in (("/keys/", "/keys/"), ("//example.net", "/"), ("logout", "/")):
        assert attempt(provider, "ada", f"/login/sso/?next={asked}", groups=["ml"]).reply.url == got


def test_behind_a_proxy_the_redirect_names_the_public_address(provider):
    chosen = provider.environment | {"ACE_OIDC_SCOPES": "email, groups"}
    with configured(chosen), override_settings(CONSOLE_URL="https://fleet.example.com"):
        asked = dict(parse_qsl(urlsplit(client().get("/login/sso/").url).query))
    assert asked["redirect_uri"] == "https://fleet.example.com/login/sso/callback/"
    assert asked["scope"] == "openid email groups"


def test_a_broken_provider_gives_a_page_that_says_so(provider, api):
    for path, reply in (
        (DISCOVERY, ("<html>", 200)),
        (DISCOVERY, ([], 200)),
        (DISCOVERY, ({"issuer": provider.url}, 200)),
        (DISCOVERY, ({"issuer": "https://other.example"}, 200)),
        ("/jwks", ({}, 200)),
        ("/oauth2/token", ({"error": "invalid_client"}, 401)),
        ("/oauth2/token", ({"access_token": "a", "userinfo": {"sub": "x", "groups": "root"}}, 200)),
        ("/oauth2/token", ({"access_token": "a", "id_token": "a.b.c"}, 200)),
    ):
        provider.replies = {path: reply}
        page = attempt(provider, "ada", groups=["root"]).reply
        assert (page.status_code in (400, 502), 'role="alert"' in page.text) == (True, True), reply
    assert accounts(api) == {}


def test_the_local_admin_signs_in_while_the_provider_hangs(provider, server, monkeypatch):
    monkeypatch.setattr(flow, "TIMEOUT_SECONDS", 60)
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor(1) as thread:
        issuer = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with configured(provider.environment | {"ACE_OIDC_ISSUER": issuer}):
            waiting = thread.submit(server.get, "/login/sso/", {})
            with silent.accept()[0]:
                assert "single sign-on" in server.get("/login/", {}).body
                assert not signed_out(sign_in("admin"))
                assert not waiting.done()
            assert "cannot be reached" in waiting.result().body
            monkeypatch.setattr(flow, "TIMEOUT_SECONDS", 0.05)
            assert server.get("/login/sso/", {}).status == 504
