"""A member sees and changes their own keys, and finds no trace of anyone else's."""

import html
import re
from urllib.parse import urljoin

import pytest
from asgiref.sync import async_to_sync
from django.urls import resolve
from websockets.exceptions import ConnectionClosedError

from fleet.access import roles
from fleet.live import consumer
from fleet.models import DevKey, Tenant
from fleet.serializers import member_keys
from fleet.usage.store import store
from tests.fleet.access.audiences import MEMBERS_TOO
from tests.fleet.access.test_websocket_auth import cookie, socket
from tests.fleet.control import BACKEND, catalog
from tests.fleet.misses.samples import log_request
from tests.fleet.people import add_user, sign_in
from tests.fleet.records import served

HIDDEN = "zebra"  # is in every name that Ada may not learn
THEIR_TOKENS = 777_777


def call(browser, method, path, **body):
    return getattr(browser, method)(f"/api/v1/{path}", body, "application/json")


@pytest.fixture
def ada(api):
    api.create("routing_rules", **BACKEND)
    api.create("tenants", name="research")
    add_user(api, "ada", "member", tenants=["research"])
    return sign_in("ada")


@pytest.fixture
def keys(api, ada):
    """Ada's key, then a teammate's, that of another tenant's member, and a service's."""
    private = {"model_alias": f"{HIDDEN}-model", "tenant": f"{HIDDEN}-team"}
    api.create("routing_rules", **BACKEND | private | {"destination": f"{HIDDEN}-pool"})
    made = [call(ada, "post", "dev_keys", name="laptop").json()]
    for name, tenant in ((f"{HIDDEN}-mate", "research"), (f"{HIDDEN}-far", f"{HIDDEN}-team")):
        add_user(api, name, "member", tenants=[tenant])
        made.append(call(sign_in(name), "post", "dev_keys", name=f"{HIDDEN}-key").json())
    made.append(api.create("dev_keys", name=f"{HIDDEN}-service", tenant="research"))
    for key in made:
        record = {"dev_key": key["id"], "tenant": key["tenant"], "model_alias": "llama"}
        if key is made[0]:
            log_request(f"request-{key['id']}", record)
        else:
            record |= {"user_agent": HIDDEN, "end_user": HIDDEN, "client_request_id": "c"}
            record |= {"prompt_tokens": THEIR_TOKENS}
            log_request(f"request-{key['id']}", record, lost_tokens=THEIR_TOKENS)
    return [key["id"] for key in made]


def text_of(reply):
    async def streamed():
        return b"".join([chunk async for chunk in reply]).decode()

    text = async_to_sync(streamed)() if reply.streaming else reply.text
    return re.sub(r'name="csrfmiddlewaretoken" value="\w+"', "", text)


def addresses(key):
    """Every route that is open to members, aimed at this key in each way that it can be."""
    for route in sorted(MEMBERS_TOO):
        path = route.replace("/1", f"/request-{key}" if "requests" in route else f"/{key}")
        yield path
        if "/1" not in route:
            for query in (f"dev_key={key}", "tenant=research", "model_alias=llama", "status=200"):
                yield f"{path}?{query}"
    for by in ("dev_key", "tenant", "model_alias", "endpoint", "end_user"):
        yield f"/?by={by}"
        yield from (f"/api/v1/{path}?by={by}" for path in ("usage/breakdown", "exports/usage.csv"))
    yield from (
        "/keys/?q=e",
        "/keys/?model=llama",
        f"/api/v1/usage?end_user={HIDDEN}",
        "/requests/?client_request_id=c",
        *(f"/api/v1/{path}?end_user={HIDDEN}" for path in ("requests", "exports/requests.csv")),
    )


def test_nothing_that_a_member_can_open_tells_of_anyone_else(ada, keys, console):
    def telling(browser, paths):
        signs = re.compile(f"{HIDDEN}|777,?777|778,?777|2,?334,?331|2\\.3\\d?M|778k", re.IGNORECASE)
        return {path for path in paths if signs.search(text_of(browser.get(path)))}

    assert telling(ada, {path for key in keys for path in addresses(key)}) == set()
    assert len(telling(console, set(addresses(keys[1])))) > 50  # an admin does find them there


def test_a_member_has_their_own_usage_also_after_revoking_the_key(ada, keys):
    own, request = keys[0], f"request-{keys[0]}"
    assert call(ada, "delete", f"dev_keys/{own}").status_code == 204
    assert ada.get("/api/v1/usage").json()["totals"]["prompt_tokens"] == 1000
    [by_key] = ada.get("/api/v1/usage/breakdown").json()["results"]
    [cause] = ada.get("/api/v1/miss_causes").json()["results"]
    assert (by_key["name"], cause["lost_tokens"]) == ("laptop (revoked)", 900)
    assert [each["id"] for each in ada.get("/api/v1/requests").json()["results"]] == [request]
    assert re.findall(r"request-\d", text_of(ada.get("/api/v1/exports/requests.csv"))) == [request]
    diagnosis = ada.get(f"/api/v1/requests/{request}").json()["diagnosis"]
    assert (diagnosis["title"], diagnosis["considered"]) == ("Evicted", [])
    assert "Evicted" in ada.get("/").text


@pytest.mark.parametrize("by", ["end_user", "model_alias", "tenant", "endpoint"])
def test_a_members_sums_are_those_of_their_own_requests(api, ada, by):
    def sums(rows):
        timed = ("ttft_ms", "estimates")
        return [(row["member"], row["figures"] | dict.fromkeys(timed)) for row in rows]

    own = call(ada, "post", "dev_keys", name="webui").json()["id"]
    kinds = [
        {"end_user": "grace", "cached_tokens": 500, "cost": 10**7, "saved": 3},
        {"end_user": "grace", "cached_tokens": 499, "ago": 600, "replica": "own-0"},
        {"end_user": "linus", "cached_tokens": None, "model_alias": "other"},
        {"end_user": "ken", "status": 429, "count": 3, "prompt_tokens": None, "endpoint": ""},
        {"cached_tokens": 2000},
    ]
    store([served(dev_key=own, **each) for each in kinds])
    alone = sums(api.list(f"usage/breakdown?by={by}"))
    store([served(dev_key=own + 1, **each) for each in kinds])

    assert sums(ada.get(f"/api/v1/usage/breakdown?by={by}").json()["results"]) == alone
    series = ada.get("/api/v1/usage?end_user=grace").json()["series"]
    assert [each["figures"]["requests"] for each in series if each["figures"]["requests"]] == [1, 1]
    assert text_of(ada.get("/api/v1/exports/usage.csv?by=end_user")).count("grace,grace") == 2
    assert "/requests/?end_user=grace" in ada.get("/?by=end_user").text


def test_anothers_key_answers_as_one_that_does_not_exist(ada, keys):
    def answers(key):
        skills = {"dev_key": key, "skills": {"prefix_kv_cache": False}}
        replies = [
            call(ada, "patch", f"dev_keys/{key}", name="mine"),
            call(ada, "post", f"dev_keys/{key}/rotate"),
            call(ada, "post", "dev_key/skills", **skills),
            call(ada, "delete", f"dev_keys/{key}"),
            ada.post(f"/keys/{key}/skills/", {"skill": "prefix_kv_cache"}),
            ada.post(f"/keys/{key}/rotate/"),
            ada.post(f"/keys/{key}/delete/"),
            ada.post(f"/keys/{key}/", {"name": ""}),
            ada.get(f"/api/v1/requests/request-{key}"),
        ]
        return [(each.status_code, text_of(each).replace(f"id {key}", "")) for each in replies]

    before = list(DevKey.objects.values())
    nothing = [(status, text.replace("/999/", "/")) for status, text in answers(999)]
    for key in keys[1:]:
        assert [(s, text.replace(f"/{key}/", "/")) for s, text in answers(key)] == nothing
    assert list(DevKey.objects.values()) == before


def test_no_error_or_warning_names_what_others_have(ada, keys):
    def error(**fields):
        reply = call(ada, "post", "dev_keys", name="k", **fields)
        return reply.status_code, reply.json()

    assert error(tenant=f"{HIDDEN}-team") == error(tenant="unheard-of")
    assert error(owner=f"{HIDDEN}-mate") == error(owner="nobody")
    assert (error(owner=None)[0], error(tenant="default")[0]) == (400, 400)
    assert not Tenant.objects.filter(name="unheard-of").exists()
    [warning] = error(models=[f"{HIDDEN}-mode"])[1]["warnings"]
    assert "Did you mean" not in warning
    twin = ada.post("/keys/new/", {"name": f"{HIDDEN}-key", "tenant": "research"})
    assert "is ready" in twin.text  # with no warning that the name is taken
    same = call(ada, "post", "dev_keys", id=keys[1], name=f"{HIDDEN}-key").json()
    assert (same["id"] in keys, same["owner"]) == (False, "ada")


def test_every_link_that_a_member_is_shown_opens(ada, keys):
    waiting, seen = ["/"], set()
    while waiting:
        path = waiting.pop()
        reply = ada.get(path)
        assert reply.status_code == 200, path
        for found in re.findall(r'(?:href|hx-get)="([/?][^"#]*)', text_of(reply)):
            link = urljoin(path, html.unescape(found))
            if not link.startswith("/static/") and link.partition("?")[0] not in seen:
                seen.add(link.partition("?")[0])
                waiting.append(link)
    assert {"keys-recipes", "keys-delete", "request"} <= {resolve(each).url_name for each in seen}


def test_a_member_can_tighten_a_limit_but_not_loosen_it(api, ada):
    limits = {"rpm": 10, "tpm": 10, "max_concurrent": 10, "budget": 10}
    bounds = limits | {"models": ["lla*"], "expires_at": "2001-01-02T00:00:00Z"}
    made = api.create("dev_keys", name="k", owner="ADA", tenant="research", **bounds)
    path, before = f"dev_keys/{made['id']}", catalog().keys[0]
    api.patch(f"users/{api.list('users')[1]['id']}", tenants=["research", "shop"])
    for name, value in (
        *((name, value) for name in limits for value in (11, None)),
        ("budget", ""),
        ("budget_period", "day"),
        ("models", []),
        ("models", None),
        ("models", ["l*"]),
        ("models", ["llama", "other"]),
        ("expires_at", None),
        ("expires_at", "2999-01-01T00:00:00Z"),
        ("tenant", "shop"),
        ("owner", None),
        ("priority", "interactive"),
    ):
        reply = call(ada, "patch", path, **{name: value})
        assert (reply.status_code, list(reply.json())) == (400, [name]), value
    assert "Only an admin can raise" in ada.post(f"/keys/{made['id']}/", {"name": "k"}).text
    assert catalog().keys == (before,)
    rotated = call(ada, "post", f"{path}/rotate").json()
    assert {name: rotated[name] for name in bounds} == bounds
    tighter = dict.fromkeys(limits, 9) | {"models": ["llama"], "expires_at": "2001-01-01T00:00:00Z"}
    assert call(ada, "patch", path, **tighter).status_code == 200
    assert {name: api.get(path)[name] for name in bounds} == tighter


def test_a_lowered_highest_priority_binds_the_keys_that_members_already_have(api, ada):
    [tenant] = (f"tenants/{t['id']}" for t in api.list("tenants") if t["name"] == "research")
    api.patch(tenant, max_priority="interactive")
    call(ada, "post", "dev_keys", name="early", priority="interactive")
    api.create("dev_keys", name="service", tenant="research", priority="interactive")
    assert {key.priority for key in catalog().keys} == {"interactive"}
    api.patch(tenant, max_priority="batch")
    assert call(ada, "post", "dev_keys", name="late").json()["priority"] == "batch"
    assert [key.priority for key in catalog().keys] == ["batch", "interactive", "batch"]
    assert [key["priority"] for key in api.list("dev_keys")] == ["batch", "interactive", "batch"]


def test_a_member_has_a_bounded_number_of_keys_and_changes(ada, monkeypatch):
    monkeypatch.setattr(member_keys, "MAX_KEYS", 1)
    monkeypatch.setattr(roles.MemberChanges, "rate", "4/hour")
    first = call(ada, "post", "dev_keys", name="a").json()["id"]
    assert "Revoke one" in call(ada, "post", "dev_keys", name="b").text
    call(ada, "delete", f"dev_keys/{first}")
    second = call(ada, "post", "dev_keys", name="b").json()["id"]
    assert call(ada, "post", f"dev_keys/{second}/rotate").status_code == 429
    assert ada.post(f"/keys/{second}/rotate/").status_code == 429
    assert (ada.get("/").status_code, ada.post("/logout/").status_code) == (200, 302)


def test_losing_a_tenant_or_the_account_revokes_keys_after_a_warning(api, ada, console):
    user = api.list("users")[1]["id"]
    api.patch(f"users/{user}", tenants=["research", "shop"])
    for tenant in ("research", "shop"):
        call(ada, "post", "dev_keys", name=f"in-{tenant}", tenant=tenant)
    assert "“in-research”, “in-shop”" in console.post(f"/people/{user}/", {"role": "member"}).text
    assert "“in-research”, “in-shop”" in console.get(f"/people/{user}/delete/").text
    assert len(catalog().keys) == 2
    api.patch(f"users/{user}", tenants=["shop"])
    assert [key.name for key in catalog().keys] == ["in-shop"]
    api.call("DELETE", f"users/{user}")
    assert catalog().keys == ()
    revoked = [each for each in api.list("audit_log?kind=dev_key") if each["action"] == "deleted"]
    assert [each["before"]["owner"] for each in revoked] == ["ada", "ada"]


def test_becoming_a_member_closes_an_open_socket(api, server, monkeypatch):
    monkeypatch.setattr(consumer, "RECHECK_SECONDS", 0.05)
    user = add_user(api, "ada", "read_only")
    with socket(server, server.url, Cookie=cookie(sign_in("ada"))) as admitted:
        api.patch(user, role="member")
        with pytest.raises(ConnectionClosedError, match="4401"):
            list(admitted)
