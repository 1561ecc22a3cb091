"""Django's settings, all taken from the environment. Importing them touches no file or server."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urlsplit

import dj_database_url
import django_stubs_ext
from click import ClickException
from django.http.request import split_domain_port

import templates
from ace_fleet.data_folder import default_data_dir
from ace_fleet.environment import setting, sso_settings

django_stubs_ext.monkeypatch()  # lets Django's classes take type parameters

_STOCK_POSTGRES = "django.db.backends.postgresql"


def _database() -> dict[str, Any]:
    url = setting("DATABASE_URL")
    database: dict[str, Any] = (
        dict(dj_database_url.parse(url))
        if url
        else {"ENGINE": "django.db.backends.sqlite3", "NAME": DATA_DIR / "fleet.sqlite3"}
    )
    if database["ENGINE"].endswith("sqlite3"):
        # Several processes write. A transaction that took its lock late would fail, not wait.
        defaults = {
            "transaction_mode": "IMMEDIATE",
            "timeout": 20,
            # A deleted or hashed name of an end user must not stay in the file's free pages.
            "init_command": "PRAGMA journal_mode=WAL; PRAGMA secure_delete=ON",
        }
    else:
        database["ENGINE"] = database["ENGINE"].replace(_STOCK_POSTGRES, "fleet.db.postgres")
        defaults = {"connect_timeout": 5}
    return database | {"OPTIONS": defaults | database.get("OPTIONS", {})}


def _console() -> SplitResult:
    """Where browsers reach the console through a proxy, spelt as they spell an origin."""
    url = setting("ACE_CONSOLE_URL").lower().rstrip("/")
    if not url:
        return urlsplit("")
    if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?", url, re.ASCII):
        raise ClickException("Write ACE_CONSOLE_URL as https://fleet.example.com, with no path.")
    return urlsplit(url.removesuffix(":443" if url.startswith("https") else ":80"))


SECRET_KEY = setting("ACE_SECRET_KEY")
REDIS_URL = setting("REDIS_URL")
GATEWAY_URL = setting("ACE_GATEWAY_URL")
GATEWAY_INTERNAL_URL = setting("ACE_GATEWAY_INTERNAL_URL")  # where control itself reaches it
SSO = sso_settings()
DATA_DIR = default_data_dir().expanduser()
DATABASES = {"default": _database()}
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "[::1]"]
ALLOWED_HOSTS += setting("ACE_ALLOWED_HOSTS").replace(",", " ").split()

_CONSOLE = _console()
CONSOLE_URL = _CONSOLE.geturl()
if _CONSOLE.netloc:
    ALLOWED_HOSTS.append(split_domain_port(_CONSOLE.netloc)[0])
    CSRF_TRUSTED_ORIGINS = [CONSOLE_URL]
if _CONSOLE.scheme == "https":
    SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = SECURE_SSL_REDIRECT = True
    SECURE_SSL_HOST = _CONSOLE.netloc
    SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    SECURE_REDIRECT_EXEMPT = ["^api/"]  # for scripts inside the network; no cookie goes there
    SECURE_HSTS_SECONDS = 365 * 86_400
    SECURE_HSTS_INCLUDE_SUBDOMAINS = True
    SILENCED_SYSTEM_CHECKS = ["security.W021"]  # HSTS preloading is for the domain's owner to ask

DEBUG = False
USE_I18N = False
TIME_ZONE = "UTC"
ROOT_URLCONF = "fleet.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.humanize",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_htmx",
    "drf_spectacular_sidecar",
    "fleet",
]

MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "servestatic.middleware.ServeStaticMiddleware",
    "fleet.metrics.calls.observe",
    "fleet.access.browser_policy.restrict",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "fleet.pages.editor.drafts.KeepDrafts",
    "django.contrib.auth.middleware.LoginRequiredMiddleware",
    "fleet.access.roles.PageRoles",
    "fleet.audit.log.audit_middleware",
    "fleet.pages.return_to.ReturnTo",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "fleet.pages.editor.submissions.SubmitOnce",
]

AUTH_USER_MODEL = "fleet.User"
_VALIDATION = "django.contrib.auth.password_validation"
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": f"{_VALIDATION}.MinimumLengthValidator", "OPTIONS": {"min_length": 10}},
    {"NAME": f"{_VALIDATION}.CommonPasswordValidator"},
]
LOGIN_URL = "login"
LOGIN_REDIRECT_URL = "overview"
LOGOUT_REDIRECT_URL = "login"
# Browsers share cookies between the ports of one host, so Django's usual names would collide.
SESSION_COOKIE_NAME = "ace_session"
MESSAGE_STORAGE = "django.contrib.messages.storage.session.SessionStorage"

_TEMPLATES_DIR = Path(templates.__file__).parent
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [_TEMPLATES_DIR],
        "OPTIONS": {
            "builtins": [
                "django.contrib.humanize.templatetags.humanize",
                "django.templatetags.static",
                "fleet.pages.tags",
                "fleet.pages.units",
            ],
            "context_processors": [
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
                "django.template.context_processors.request",
                "fleet.access.roles.template_context",
            ],
        },
    }
]

STATIC_URL = "/static/"
STATICFILES_DIRS = [_TEMPLATES_DIR / "static"]
SERVESTATIC_USE_FINDERS = True  # straight from the installed packages, with no collectstatic
SERVESTATIC_MAX_AGE = 0  # names carry no hash, so a browser must ask again after an upgrade

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": [
        "fleet.api.auth.TokenAuthentication",
        "rest_framework.authentication.SessionAuthentication",
    ],
    "DEFAULT_PERMISSION_CLASSES": [
        "fleet.access.roles.ApiRoles",
        "fleet.api.queries.KnownParameters",
    ],
    "DEFAULT_PARSER_CLASSES": ["fleet.api.parsing.JSONObjectParser"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_CONTENT_NEGOTIATION_CLASS": "fleet.api.parsing.AlwaysJSON",
    "DEFAULT_PAGINATION_CLASS": "fleet.api.paging.OldestFirst",
    "EXCEPTION_HANDLER": "fleet.api.errors.explain",
    "DEFAULT_SCHEMA_CLASS": "fleet.api.openapi.Operations",
    "UNICODE_JSON": False,
}

SPECTACULAR_SETTINGS = {
    "TITLE": "ACE Fleet",
    "DESCRIPTION": "The control plane's REST API. Models are served under /v1, with a dev key.",
    "VERSION": "1",
    "SCHEMA_PATH_PREFIX": "/api/v1",
    "SERVE_INCLUDE_SCHEMA": False,
    "SERVE_PERMISSIONS": REST_FRAMEWORK["DEFAULT_PERMISSION_CLASSES"],
    "AUTHENTICATION_WHITELIST": ["fleet.api.auth.TokenAuthentication"],
    "COMPONENT_SPLIT_REQUEST": True,
    "COMPONENT_NO_READ_ONLY_REQUIRED": True,  # a new key's secret is in one reply only
    "PREPROCESSING_HOOKS": ["fleet.api.openapi.without_trailing_slashes"],
    # Without the default hook, choices stay with their field, and need no name of their own.
    "POSTPROCESSING_HOOKS": ["fleet.api.samples.add_samples"],
}

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    # Log only server errors, not 4xx responses.
    "loggers": {"django": {"handlers": [], "level": "ERROR"}},
}
