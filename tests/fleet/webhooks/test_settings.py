"""Webhooks in REST, the configuration file and the console. Their URLs are never shown."""

import pytest

from tests.browser import assert_accessible
from tests.fleet.control import every_row


def apply(api, *webhooks, query=""):
    reply = api.call("POST", f"configuration{query}", {"webhooks": list(webhooks)})
    assert reply.status == 200, reply
    return reply.body


def test_a_url_is_used_and_never_shown(api, console, chat):
    made = api.create("webhooks", url=f" {chat.url}\n", events=["Thrash"])
    path, shown = f"webhooks/{made['id']}", f"http://127.0.0.1:{chat.server_port}/***"
    assert (made["name"], made["url"], made["events"]) == ("127.0.0.1", shown, ["thrash"])
    api.patch(path, url=shown, name="on-call")
    delivery = api.call("POST", f"{path}/test").body
    assert (delivery["delivered"], api.get(path)["last_delivery"]) == (True, delivery)
    [(target, body)] = chat.received
    assert (target, body["event"]) == ("/hooks/hush-path?token=hush-token", "test")
    pages = [console.get(page).text for page in ("/webhooks/", f"/{path}/", "/audit/")]
    assert "hush" not in repr([pages, api.get("configuration"), api.get("audit_log"), every_row()])


def test_a_file_keeps_a_stored_url_and_warns_of_a_missing_one(api, chat):
    entry = {"url": chat.url, "events": ["budget_80"]}
    assert len(apply(api, entry)["changes"]) == 1
    [exported] = api.get("configuration")["webhooks"]
    assert apply(api, entry)["changes"] == apply(api, exported)["changes"] == []
    apply(api, exported | {"events": []})
    assert api.call("POST", f"webhooks/{api.list('webhooks')[0]['id']}/test").body["delivered"]
    apply(api, query="?prune=true")
    assert "needs its whole URL" in apply(api, exported)["warnings"][0]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"url": "ftp://host/hush"}, "http or https"),
        ({"url": "hush"}, "http or https"),
        ({"url": "https://host/hush x"}, "http or https"),
        ({"url": "https://host/hush\r\nX: 1"}, "one line"),
        ({"url": "https://me:hush@host/"}, "password"),
        ({"url": "https://host/***"}, "whole URL"),
        ({"url": "https://host/" + "hush" * 500}, "2000"),
        ({"events": ["down"]}, "endpoint_down"),
    ],
)
def test_bad_input_is_refused_without_repeating_the_url(api, fields, cause):
    reply = api.call("POST", "webhooks", {"url": "https://host/hush"} | fields)
    assert (reply.status, reply.body.keys()) == (400, fields.keys())
    assert cause in str(reply.body)
    assert "hush" not in str(reply.body)


def test_the_console_adds_tests_and_edits_a_webhook(api, page, chat):
    page.get_by_role("link", name="Webhooks").click()
    page.get_by_role("link", name="Add the first webhook").click()
    page.get_by_label("URL").fill(chat.url)
    page.get_by_label("A queue is long").check()
    assert_accessible(page, ["light"])
    page.get_by_label("URL").press("Enter")
    chat.answers.append((404, {}))
    page.get_by_role("button", name="Send a test").click()
    page.get_by_text("The test did not reach 127.0.0.1. It answered 404.").wait_for()
    page.get_by_role("link", name="Edit").click()
    page.get_by_label("A queue is long").uncheck()
    page.get_by_role("button", name="Save").click()
    page.get_by_role("button", name="Send a test").click()
    page.get_by_text("Delivered").wait_for()
    assert (api.list("webhooks")[0]["events"], len(chat.received)) == ([], 2)
