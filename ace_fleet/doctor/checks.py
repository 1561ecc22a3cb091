"""Runs the checks that a role needs, skipping those whose prerequisites failed."""

import logging
import os
from collections.abc import Iterator
from urllib.request import ProxyHandler, Request, build_opener

from click import ClickException

from ace_fleet.data_folder import DataFolder, Running
from ace_fleet.doctor import machine, running, sso, stored
from ace_fleet.doctor.findings import CheckOptions, Finding, fail, ok, refused, warn
from ace_fleet.environment import require_redis_url, setting
from ace_fleet.launch.redis_server import installed_redis_server
from bus.secret import Secret


def run_checks(options: CheckOptions) -> Iterator[Finding]:
    logging.getLogger("bus").setLevel(logging.ERROR)  # the findings already report these problems
    role, hosts_engines = options.role, options.role in ("up", "worker")
    yield machine.python()
    if hosts_engines or role == "fleet":
        yield from machine.engine(needed=role == "worker" and not setting("ACE_RUNTIMES"))
    yield machine.memory(hosts_engines=hosts_engines)
    if hosts_engines or role == "fleet":
        yield machine.disk(options.data_dir)
    try:
        yield from _fleet(options, DataFolder(options.data_dir))
    except ClickException as error:
        yield refused("data folder", error.message)


def _fleet(options: CheckOptions, folder: DataFolder) -> Iterator[Finding]:
    role = options.role
    of_up = role == "up" or (role == "fleet" and folder.database.exists())
    up = folder.running() if of_up else None
    if up:
        yield _ready("port", up.url, "Read what `up` prints: an engine may still be loading.")
    elif role in ("up", "control", "gateway"):
        yield machine.port(options)
    if role == "control":
        yield _gateway_url()
    if role in ("up", "control", "fleet"):
        yield from sso.identity_provider()
    secret = yield from stored.secret(folder if of_up else None)
    if secret and (of_up or role == "control" or (role == "fleet" and setting("DATABASE_URL"))):
        yield from stored.database(folder)
    if role == "up" and not (up or setting("REDIS_URL")):
        found = installed_redis_server() or "Valkey, which it installs from conda-forge"
        yield ok("redis", f"`up` is not running. It will start {found}.")
    else:
        yield from _bus(up, secret)


def _bus(up: Running | None, secret: Secret | None) -> Iterator[Finding]:
    if up:
        os.environ["REDIS_URL"] = up.redis_url
    try:
        redis_url = require_redis_url()
    except ClickException as error:
        yield refused("redis", error.message)
        return
    if secret:
        yield from running.fleet(redis_url, secret)


def _gateway_url() -> Finding:
    url = setting("ACE_GATEWAY_INTERNAL_URL") or setting("ACE_GATEWAY_URL")
    if not url:
        fix = "Set it to the gateways' address: the playground and pins go through it."
        return warn("gateway url", "ACE_GATEWAY_URL is not set.", fix)
    fix = "Start a gateway there, or correct ACE_GATEWAY_URL or ACE_GATEWAY_INTERNAL_URL."
    return _ready("gateway url", url.rstrip("/").removesuffix("/v1"), fix)


def _ready(check: str, url: str, fix: str) -> Finding:
    try:
        build_opener(ProxyHandler({})).open(Request(f"{url}/readyz"), timeout=5).close()
    except (OSError, ValueError) as error:
        return fail(check, f"{url} is not ready: {error}.", fix)
    return ok(check, f"{url} is ready.")
