"""Starting the control plane: credentials, the secret, and `up`'s own deployment."""

import pytest
from django.test import override_settings

from bus.catalog import EngineOptions
from fleet.catalog.publish import build_catalog
from fleet.maintenance.bootstrap import BootstrapError, Credentials, prepare
from fleet.maintenance.quick_start import deploy_local, first_dev_key
from fleet.models import ApiToken, Destination, DevKey, ModelAlias, RoutingRule, User


def deploy(model="m", alias="default", replicas=1):
    options = EngineOptions(kv_tokens=2048)
    return deploy_local(model=model, alias=alias, replicas=replicas, worker="w", options=options)


def routes():
    return [(rule.model_alias, rule.destination) for rule in build_catalog().rules]


def test_credentials_are_generated_and_shown_once(blank_database):
    first = prepare(None, None)
    assert prepare(None, None) == Credentials(None, None)
    assert ApiToken.from_authorization(f"Bearer {first.admin_token}").user.check_password(
        first.admin_password
    )


def test_given_credentials_replace_the_old_ones(blank_database):
    old = prepare(None, None)
    assert prepare("new password", "new-token\n") == Credentials(None, None)
    assert ApiToken.from_authorization("Bearer new-token").user.check_password("new password")
    assert ApiToken.from_authorization(f"Bearer {old.admin_token}") is None


def test_a_restart_with_the_same_password_signs_nobody_out(blank_database):
    prepare("same", None)
    before = User.objects.get().get_session_auth_hash()
    prepare("same", None)
    assert User.objects.get().get_session_auth_hash() == before


def test_another_secret_is_refused_and_changes_nothing(blank_database):
    prepare("first", None)
    with (
        override_settings(SECRET_KEY="another secret, just as long"),
        pytest.raises(BootstrapError, match="original key"),
    ):
        prepare("second", None)
    assert User.objects.get().check_password("first")


def test_the_first_key_does_not_come_back_once_revoked(database):
    assert first_dev_key().startswith("sk-ace-")
    DevKey.objects.get().revoke()
    assert first_dev_key() is None


def test_deploying_again_changes_nothing(database):
    name = deploy(replicas=2)
    before = build_catalog()
    assert deploy(replicas=2) == name
    assert build_catalog() == before
    assert [(p.worker, p.options.kv_tokens) for p in before.placements] == [("w", 2048)] * 2


def test_new_flags_leave_nothing_stale(database):
    deploy()
    name = deploy(model="other", alias="chat")
    assert (routes(), build_catalog().aliases) == ([("chat", name)], ("chat",))
    assert [placement.model for placement in build_catalog().placements] == ["other"]
    assert deploy(model=None) is None
    assert (routes(), build_catalog().aliases, build_catalog().destinations) == ([], (), ())


def test_the_users_own_objects_are_left_alone(database):
    theirs = Destination.objects.create(name="local", endpoints=["http://127.0.0.1:9001"])
    ours = Destination.objects.get(name=deploy())
    RoutingRule.objects.create(model_alias=ModelAlias.objects.get(), destination=theirs)
    ModelAlias.objects.create(name="mine").rules.create(destination=ours)
    deploy(model=None)
    assert routes() == [("default", "local"), ("mine", "local-2")]
    assert build_catalog().placements == ()


def test_an_alias_that_the_user_renamed_outlives_a_restart(api):
    name = deploy()
    api.call("PATCH", f"model_aliases/{ModelAlias.objects.get().pk}", {"name": "chat"})
    deploy()
    assert routes() == [("chat", name), ("default", name)]
