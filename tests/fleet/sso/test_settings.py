"""The ACE_OIDC_* variables, and what `doctor` says of them."""

import pytest

from ace_fleet.doctor.sso import identity_provider
from fleet.sso.settings import read_sso_settings

WHOLE = {"ISSUER": "https://login.example.com/a", "CLIENT_ID": "c", "CLIENT_SECRET": "s"}


def read(**given):
    return read_sso_settings(lambda name: given.get(name.removeprefix("ACE_OIDC_"), ""))


def test_it_is_off_unless_set_and_names_what_is_missing():
    assert read() is None
    with pytest.raises(ValueError, match="Set ACE_OIDC_CLIENT_SECRET"):
        read(**WHOLE | {"CLIENT_SECRET": ""})
    with pytest.raises(ValueError, match="as a URL"):
        read(**WHOLE | {"ISSUER": "login.example.com"})


def test_values_as_people_paste_them():
    discovery = WHOLE["ISSUER"] + "/.well-known/openid-configuration"
    sso = read(**WHOLE | {"ISSUER": discovery, "ADMIN_GROUPS": "cn=a,dc=x; Platform Team;"})
    assert (sso.discovery_url, sso.admin_groups) == (discovery, {"cn=a,dc=x", "Platform Team"})


def test_doctor_asks_the_provider(running_provider, monkeypatch):
    assert list(identity_provider()) == []
    for name, value in running_provider.environment.items():
        monkeypatch.setenv(name, value)
    unencrypted, answers = identity_provider()
    assert (unencrypted.level, "/login/sso/callback/" in answers.detail) == ("warn", True)
    monkeypatch.setenv("ACE_OIDC_ISSUER", running_provider.url + "/wrong")
    assert [(each.level, "404" in each.detail) for each in identity_provider()] == [("warn", True)]
    monkeypatch.delenv("ACE_OIDC_CLIENT_ID")
    assert [each.level for each in identity_provider()] == ["fail"]
