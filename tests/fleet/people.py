"""Other users than `admin`, signed in or carrying a token."""

from django.test import Client

from tests.fleet.control import PASSWORD


def client(host="localhost", token=None, **defaults):
    bearer = {"authorization": f"Bearer {token}"} if token else {}
    return Client(headers={"host": host, **bearer}, **defaults)


def sign_in(username, password=PASSWORD, **options):
    browser = client(**options)
    assert browser.post("/login/", {"username": username, "password": password}).status_code == 302
    return browser


def add_user(api, username, role, **fields):
    user = api.create("users", username=username, role=role, password=PASSWORD, **fields)
    return f"users/{user['id']}"


def signed_out(browser):
    return browser.get("/people/").status_code == 302
