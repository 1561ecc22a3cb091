"""Reads the variables that every role needs, and names what is wrong with them."""

import os

import redis
from click import ClickException

from bus.secret import Secret, SecretError
from fleet.sso.settings import SsoSettings, read_sso_settings

_UNQUOTED = "write redis://:PASSWORD@host:6379/0, with any / ? # [ ] in the password %-encoded."


def setting(name: str) -> str:
    """An empty variable is an unset one, as a compose file or `.env` often leaves it."""
    return os.environ.get(name, "").strip()


def require_secret() -> Secret:
    try:
        return Secret.from_environment()
    except SecretError as error:
        raise ClickException(str(error)) from None


def require_redis_url() -> str:
    url = setting("REDIS_URL")
    if not url:
        raise ClickException("Set REDIS_URL to the fleet's Redis, such as redis://localhost:6379/0")
    try:
        redis.Redis.from_url(url)
    except ValueError as error:
        cause = _UNQUOTED if "@" in url else error  # the parser's words may quote the password
        raise ClickException(f"REDIS_URL is not valid: {cause}") from None
    os.environ["REDIS_URL"] = url
    return url


def sso_settings() -> SsoSettings | None:
    try:
        return read_sso_settings(setting)
    except ValueError as error:
        raise ClickException(str(error)) from None


def start_django() -> None:
    """Sets up Django. This reads the settings, so the environment must be complete."""
    import django

    os.environ["DJANGO_SETTINGS_MODULE"] = "ace_fleet.settings"
    try:
        django.setup()
    except ValueError as error:
        raise ClickException(f"DATABASE_URL is not valid: {error}") from None
