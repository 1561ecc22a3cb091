import pytest
from django.test import override_settings

from fleet.sso.settings import read_sso_settings
from tests.identity_provider import IdentityProvider


def configured(environment):
    return override_settings(SSO=read_sso_settings(lambda name: environment.get(name, "")))


@pytest.fixture(scope="module")
def running_provider():
    with IdentityProvider() as provider:
        yield provider


@pytest.fixture
def provider(running_provider, api):
    """Single sign-on is on, and the groups `ml` and `web` each have a tenant."""
    running_provider.reset()
    api.create("tenants", name="research", groups=["ml"])
    api.create("tenants", name="shop", groups=["web"])
    with configured(running_provider.environment):
        yield running_provider
