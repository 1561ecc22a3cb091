"""Users, their roles and passwords, and the tokens that they create."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db.models import F
from websockets.exceptions import ConnectionClosedError

from fleet.access import throttle
from fleet.live import consumer
from fleet.maintenance.bootstrap import Credentials, prepare
from fleet.models import ApiToken, PasswordAttempt, User
from tests.fleet.access.test_websocket_auth import cookie, socket
from tests.fleet.control import PASSWORD
from tests.fleet.people import add_user, client, sign_in, signed_out

NEW_PASSWORD = " spaces count here "


def token_of(browser, role="admin"):
    body = {"name": "theirs", "role": role}
    return browser.post("/api/v1/api_tokens", body, "application/json").json()["token"]


def guess(username="admin", password="wrong", **options):
    return client(**options).post("/login/", {"username": username, "password": password})


def test_a_token_is_shown_once_and_stored_as_a_hash(api, console):
    made = api.create("api_tokens", name="ci")
    assert (made["role"], made["user"]) == ("read_only", "admin")
    assert api.call("GET", "users", token=made["token"]).status == 200
    later = api.list("api_tokens"), console.get("/tokens/").text, list(ApiToken.objects.values())
    assert made["token"] not in str(later)
    assert api.call("PATCH", f"api_tokens/{made['id']}", {"role": "admin"}).status == 400
    assert api.call("DELETE", f"api_tokens/{made['id']}").status == 204
    assert api.call("GET", "users", token=made["token"]).status == 401


def test_a_bad_user_is_refused_by_field(api):
    good = {"username": "ada", "password": PASSWORD}
    for field, value in (
        ("username", "ADMIN"),
        ("username", "a b"),
        ("password", "short"),
        ("password", "1234567890"),
        ("role", "owner"),
    ):
        reply = api.call("POST", "users", good | {field: value})
        assert (reply.status, list(reply.body)) == (400, [field]), value
    assert "password" not in api.create("users", **good)


def test_the_last_admin_stays(api, console):
    admin = User.objects.get().pk
    add_user(api, "viewer", "read_only")
    assert api.call("DELETE", f"users/{admin}").status == 409
    assert list(api.call("PATCH", f"users/{admin}", {"role": "read_only"}).body) == ["role"]
    assert "only admin" in console.post(f"/people/{admin}/delete/").text
    assert "only admin" in console.post(f"/people/{admin}/", {"role": "read_only"}).text
    assert User.objects.get(pk=admin).can_edit


def test_two_admins_stepping_down_at_once_leave_one(api):
    paths = [f"users/{User.objects.get().pk}", add_user(api, "ada", "admin")]
    with ThreadPoolExecutor(2) as threads:
        threads.map(lambda path: api.call("PATCH", path, {"role": "read_only"}), paths)
    assert sorted(User.objects.values_list("role", flat=True)) == ["admin", "read_only"]


def test_a_token_is_demoted_with_its_owner(api):
    ada = add_user(api, "ada", "admin")
    token = token_of(sign_in("ada"))
    assert api.call("POST", "model_aliases", {"name": "a"}, token).status == 201
    api.patch(ada, role="read_only")
    assert api.call("POST", "model_aliases", {"name": "b"}, token).status == 403


def test_a_removed_user_loses_login_tokens_and_sockets(api, server, monkeypatch):
    monkeypatch.setattr(consumer, "RECHECK_SECONDS", 0.05)
    ada = add_user(api, "ada", "admin")
    browser = sign_in("ada")
    token = token_of(browser)
    with (
        socket(server, server.url, Cookie=cookie(browser)) as by_login,
        socket(server, Authorization=f"Bearer {token}") as by_token,
    ):
        assert api.call("DELETE", ada).status == 204
        for each in (by_login, by_token):
            with pytest.raises(ConnectionClosedError, match="4401"):
                list(each)
    assert signed_out(browser)
    assert api.call("GET", "users", token=token).status == 401


def test_a_restart_brings_admin_back_only_when_asked(api):
    add_user(api, "ada", "admin")
    assert api.call("DELETE", f"users/{User.objects.get(username='admin').pk}").status == 204
    assert prepare(None, None) == Credentials(None, None)
    assert not ApiToken.objects.exists()
    prepare(NEW_PASSWORD, None)
    assert "New user" in sign_in("admin", NEW_PASSWORD).get("/people/").text


@pytest.mark.parametrize("path", ["/password/", "/api/v1/password"])
def test_a_viewer_changes_their_own_password_and_ends_their_other_logins(api, path):
    add_user(api, "viewer", "read_only")
    here, elsewhere = sign_in("viewer"), sign_in("viewer")
    as_json = ["application/json"] if "api" in path else []
    change = {"current_password": "not it", "new_password": NEW_PASSWORD}
    assert "not your password" in here.post(path, change, *as_json).text
    assert not signed_out(elsewhere)
    here.post(path, change | {"current_password": PASSWORD}, *as_json)
    assert (signed_out(here), signed_out(elsewhere)) == (False, True)
    sign_in("viewer", NEW_PASSWORD)


def test_an_admin_sets_a_password_exactly_as_typed(api, console):
    console.post("/people/new/", {"username": " ada ", "password": NEW_PASSWORD})
    ada = sign_in("ada", NEW_PASSWORD)
    path = f"/people/{User.objects.get(username='ada').pk}/"
    console.post(path, {"role": "admin", "password": ""})
    assert not signed_out(ada)
    console.post(path, {"role": "admin", "password": PASSWORD})
    assert signed_out(ada)


def test_people_change_at_once_while_redis_is_down(fragile_redis, api):
    token = api.create("api_tokens", name="ci")
    fragile_redis.stop()
    assert api.call("DELETE", f"api_tokens/{token['id']}").status == 204


def test_guessing_is_throttled_without_locking_out_another_address(database):
    assert {guess().status_code for _ in range(throttle.PER_USER_AND_ADDRESS)} == {200}
    refused = guess(" admin ", PASSWORD)
    assert (refused.status_code, "Too many" in refused.text) == (429, True)
    assert 0 < int(refused["Retry-After"]) <= throttle.WINDOW.total_seconds()
    sign_in("admin", REMOTE_ADDR="192.0.2.7")
    PasswordAttempt.objects.update(at=F("at") + 12 * throttle.WINDOW)  # the clock is set back
    assert int(guess()["Retry-After"]) <= throttle.WINDOW.total_seconds()
    PasswordAttempt.objects.update(at=F("at") - throttle.WINDOW)
    sign_in("admin")
    assert not PasswordAttempt.objects.exists()


def test_one_address_cannot_try_name_after_name(database, monkeypatch):
    monkeypatch.setattr(throttle, "PER_ADDRESS", 3)
    assert [guess(f"user{n}").status_code for n in range(4)] == [200, 200, 200, 429]


def test_password_change_attempts_are_throttled(api):
    change = {"current_password": "wrong", "new_password": NEW_PASSWORD}
    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda _: api.call("POST", "password", change), range(20)))
    assert api.call("POST", "password", change | {"current_password": PASSWORD}).status == 429
    assert {reply.status for reply in replies} == {400, 429}
