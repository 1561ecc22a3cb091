"""Control, two gateways and two workers, each a command of its own, and two engines deployed."""

import asyncio
import json
import secrets
import sys
import urllib.request
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import psutil

from benchmarks.rig.process import Process, free_port, until
from benchmarks.rig.running_fleet import clean_environment
from benchmarks.rig.servers import Postgres, Redis
from benchmarks.rig.tiny_model import save_tiny_model
from bus.link import BusError, Link
from bus.secret import Secret
from bus.topics import GATEWAYS, USAGE, WORKERS

T = TypeVar("T")

ALIAS = "tiny"
REPLICAS = 2
_OPTIONS = {"kv_tokens": 8192, "dtype": "float32"}
# Linux gives all of 127/8 to loopback, so there each worker has an address of its own.
_WORKER_HOSTS = ["127.0.0.2", "127.0.0.3"] if sys.platform == "linux" else ["127.0.0.1"] * 2


class Role(Process):
    def __init__(
        self, name: str, host: str, folder: Path, environment: dict[str, str], *words: str
    ) -> None:
        port = free_port(host)
        self.url = f"http://{host}:{port}"
        command = [sys.executable, "-P", "-m", "ace_fleet", *words, "--host", host, "--port", port]
        super().__init__(name, command, folder, env=environment)


class Fleet:
    """Each process logs to a file of its name in `folder`."""

    def __init__(self, folder: Path, model_words: int = 0) -> None:
        self.folder = folder
        self._model_words = model_words
        self._secret_key, self.token = secrets.token_hex(32), secrets.token_hex(16)
        self._keys: list[int] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.postgres = stack.enter_context(Postgres())
            self.redis = stack.enter_context(Redis(self.folder))
            self._loop = stack.enter_context(asyncio.Runner(loop_factory=asyncio.new_event_loop))
            self._link = Link(self.redis.url, Secret(self._secret_key))
            stack.callback(self.on_bus, Link.close)
            self._define_roles()
            for role in self.roles:
                stack.enter_context(role)
            self._deploy()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    @property
    def roles(self) -> list[Role]:
        return [self.control, *self.gateways, *self.workers]

    def on_bus(self, call: Callable[[Link], Awaitable[T]]) -> T:
        return self._loop.get_loop().run_until_complete(call(self._link))

    def admin(self, path: str, body: object = None, method: str | None = None) -> Any:
        """A REST call: by default POST with a body, GET without. Raises OSError."""
        data = None if body is None else json.dumps(body).encode()
        url = f"{self.control.url}/api/v1/{path}"
        return json.loads(_fetch(url, self.token, data, method) or "null")

    def metrics(self, role: Role) -> str:
        return _fetch(f"{role.url}/metrics", self.token).decode()

    def new_key(self) -> dict[str, Any]:
        made: dict[str, Any] = self.admin("dev_keys", {"name": secrets.token_hex(4)})
        self._keys.append(made["id"])
        return made

    def lost_keys(self) -> set[int]:
        """The ids of keys that control confirmed, but that are not in the database."""
        return set(self._keys) - {row[0] for row in self.postgres.query("TABLE fleet_devkey")}

    def await_usage(self) -> None:
        """Waits until control has stored every usage record that is queued in Redis."""
        until(lambda: not self.on_bus(lambda link: link.length(USAGE)), "usage to be stored", 900)

    def accepting(self, key: str, alias: str = ALIAS) -> int:
        """How many gateways take the key, and offer it the alias."""
        count = 0
        for gateway in self.gateways:
            with suppress(OSError):
                models = json.loads(_fetch(f"{gateway.url}/v1/models", key))["data"]
                count += any(model["id"] == alias for model in models)
        return count

    def engines(self) -> dict[str, tuple[str, str]]:
        """The worker and URL of each engine that every gateway finds healthy, by its boot id."""
        try:
            workers = self.on_bus(lambda link: link.present(WORKERS))
            gateways = self.on_bus(lambda link: link.present(GATEWAYS))
        except BusError:
            return {}
        views = [{each.url for each in beat.endpoints if each.healthy} for beat in gateways]
        return {
            engine.status.boot_id: (worker.name, engine.status.url)
            for worker in workers
            for engine in worker.engines
            if engine.status.state == "ready"
            and sum(engine.status.url in view for view in views) >= len(self.gateways)
        }

    def worker_of(self, url: str) -> Role:
        name = next(worker for worker, each in self.engines().values() if each == url)
        return next(worker for worker in self.workers if worker.name == name)

    def engine_process(self, url: str) -> psutil.Process:
        port = urlsplit(url).port
        return next(
            process
            for process in self.worker_of(url).process_tree()
            if any(c.status == "LISTEN" and c.laddr.port == port for c in process.net_connections())
        )

    def spread(self) -> None:
        """Gives each worker one engine again, by scaling down and up as an operator would."""
        until(lambda: len(self.on_bus(lambda link: link.present(WORKERS))) == 2, "both workers")
        for replicas in (1, REPLICAS):
            self.admin(f"deployments/{self._deployment}", {"replicas": replicas}, "PATCH")
        self._await_engines()

    def _define_roles(self) -> None:
        shared = clean_environment() | {
            "REDIS_URL": self.redis.url,
            "ACE_SECRET_KEY": self._secret_key,
            "ACE_DATA_DIR": str(self.folder / "data"),
        }
        self.gateways = [
            Role(f"gateway-{n}", "127.0.0.1", self.folder, shared, "gateway") for n in (1, 2)
        ]
        self.workers = [
            Role(f"worker-{n}", host, self.folder, shared, "worker", f"--name=worker-{n}")
            for n, host in enumerate(_WORKER_HOSTS, 1)
        ]
        own = {
            "DATABASE_URL": self.postgres.url,
            "ACE_ADMIN_TOKEN": self.token,
            "ACE_GATEWAY_URL": self.gateways[0].url,
        }
        self.control = Role("control", "127.0.0.1", self.folder, shared | own, "control")

    def _deploy(self) -> None:
        def workers_are_listed() -> bool:
            with suppress(OSError):
                return len(self.admin("workers")["results"]) == len(self.workers)
            return not all(role.running for role in self.roles)

        self.control.wait_until(workers_are_listed)
        for role in self.roles:
            role.wait_until(lambda: True)
        model = str(save_tiny_model(self.folder / "model", self._model_words))
        deployment = {"name": ALIAS, "model": model, "replicas": REPLICAS, "options": _OPTIONS}
        self._deployment = self.admin("deployments", deployment)["id"]
        self.admin("routing_rules", {"model_alias": ALIAS, "destination": ALIAS})
        self.key: str = self.new_key()["key"]
        self._await_engines()

    def _await_engines(self) -> None:
        def spread_out() -> bool:
            names = sorted(worker for worker, _ in self.engines().values())
            return names == [worker.name for worker in self.workers]

        until(spread_out, f"an engine on each worker; the logs are in {self.folder}")


def _fetch(url: str, token: str, data: bytes | None = None, method: str | None = None) -> bytes:
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    request = urllib.request.Request(url, data, headers, method=method)
    with urllib.request.urlopen(request, timeout=60) as reply:
        return bytes(reply.read())
