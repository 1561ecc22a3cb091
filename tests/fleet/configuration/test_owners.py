"""Members and their keys in the configuration document."""

import pytest
from django.core.management import call_command

from fleet.configuration.document import DocumentErrors, apply, export
from fleet.maintenance.bootstrap import prepare
from fleet.models import DevKey, Tenant, User
from tests.fleet.control import BACKEND, PASSWORD, TOKEN
from tests.fleet.people import add_user


def applied(document, prune=False):
    return apply(document, dry_run=False, prune=prune)


@pytest.fixture
def members(api):
    """A local member and one from the provider, each with a key named `ci`."""
    add_user(api, "ada", "member", tenants=["research"])
    bob = User.objects.create(username="bob", role="member", issuer="https://idp", subject="7")
    bob.tenants.add(Tenant.named("research"))
    return [api.create("dev_keys", name="ci", tenant="research", owner=n) for n in ("ada", "bob")]


def test_an_export_moves_members_and_their_keys_to_another_fleet(api, members):
    api.create("routing_rules", **BACKEND, dev_key=members[1]["id"])
    document = export()
    assert applied(document, prune=True).changes == []
    call_command("flush", interactive=False, inhibit_post_migrate=True)
    prepare(PASSWORD, TOKEN)
    [warning] = (each for each in applied(document).warnings if each.startswith("users"))
    assert warning.startswith("users: ada: They cannot sign in")
    assert export() == document
    assert DevKey.objects.get(rules__isnull=False).owner.subject == "7"


def test_an_older_file_takes_nothing_from_members(members):
    bob = {"username": "bob", "role": "admin", "issuer": "https://idp", "subject": "7"}
    document = {"users": [{"username": "ada"}, bob | {"tenants": []}], "dev_keys": []}
    assert applied(document, prune=True).changes == []
    assert applied({"users": []}, prune=True).changes == []
    with pytest.raises(DocumentErrors):
        applied({"users": [bob | {"username": "robert"}]})


def test_a_name_alone_never_means_a_members_key(members):
    with pytest.raises(DocumentErrors):
        applied({"routing_rules": [BACKEND | {"dev_key": "ci"}]})
    keys = [{"name": "ci"}, {"name": "ci", "owner": "Ada", "tenant": "research", "rpm": 5}]
    [new] = applied({"dev_keys": keys, "routing_rules": [BACKEND | {"dev_key": "ci"}]}).new_keys
    assert DevKey.objects.get(rules__isnull=False).pk == new["id"]
    assert DevKey.objects.get(rpm=5).pk == members[0]["id"]


def test_an_entry_gives_an_owner_to_a_key_that_had_none(api, members):
    key = api.create("dev_keys", name="bot")
    assert applied({"dev_keys": [{"name": "bot", "owner": "ada"}]}).new_keys == []
    assert api.get(f"dev_keys/{key['id']}")["owner"] == "ada"
