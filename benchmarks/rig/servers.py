"""A temporary PostgreSQL and Redis on loopback, each behind a password and TLS."""

import ipaddress
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import psutil
import psycopg
import redis
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ace_fleet.launch.redis_server import find_redis_server
from benchmarks.rig.process import Process, free_port

HOST = "127.0.0.1"
PASSWORD = "p@ss/word:1"  # it must be escaped in a URL


class Postgres(Process):
    """A `with` block makes a cluster, which `url` names, and deletes it at its end."""

    def __init__(self) -> None:
        # PostgreSQL refuses root, and another user could not enter a caller's private folder.
        self._user: dict[str, Any] = {"user": "nobody"} if os.geteuid() == 0 else {}
        self._folder = folder = Path(tempfile.mkdtemp(prefix="ace-postgres-"))
        self.port = free_port()
        self._certificate, key = write_certificate(folder)
        settings = {
            "listen_addresses": HOST,
            "port": self.port,
            "unix_socket_directories": "",
            "ssl": "on",
            "ssl_cert_file": self._certificate,
            "ssl_key_file": key,
            "shared_buffers": "16MB",
            "dynamic_shared_memory_type": "mmap",  # a kill then leaves nothing outside the folder
            "fsync": "off",  # what a killed process wrote is in the kernel's cache all the same
        }
        flags = [f"--{name}={value}" for name, value in settings.items()]
        command = [postgres_program("postgres"), "-D", folder / "data", *flags]
        super().__init__("postgres", command, folder, **self._user)
        self.url = self._url("postgres")

    def __enter__(self) -> Self:
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            for path in (self._folder, *self._folder.iterdir()):
                shutil.chown(path, self._user["user"])
        flags = "--username=ace --pwfile=password --auth=scram-sha-256 -E UTF8 --no-locale -N"
        command = [postgres_program("initdb"), *flags.split(), "data"]
        subprocess.run(
            command, cwd=self._folder, stdout=subprocess.DEVNULL, check=True, **self._user
        )
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        self._popen.send_signal(signal.SIGQUIT)  # the fastest stop that frees shared memory
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(10)
        self.kill()
        shutil.rmtree(self._folder)

    def start(self) -> None:
        super().start()
        self.wait_until(self._answers)

    def kill(self) -> None:
        process_tree = self.process_tree()
        super().kill()
        psutil.wait_procs(process_tree, timeout=3)  # a leftover backend blocks the next start

    def query(self, sql: str) -> list[tuple[Any, ...]]:
        with psycopg.connect(self.url, autocommit=True, connect_timeout=5) as connection:
            cursor = connection.execute(sql.encode())
            return cursor.fetchall() if cursor.description else []

    def _url(self, database: str) -> str:
        address = f"ace:{quote(PASSWORD, safe='')}@{HOST}:{self.port}"
        return (
            f"postgres://{address}/{database}?sslmode=verify-full&sslrootcert={self._certificate}"
        )

    def _answers(self) -> bool:
        with suppress(psycopg.OperationalError):
            return bool(self.query("SELECT 1"))
        return False


class Redis(Process):
    """Keeps nothing on disk, so it comes back empty."""

    def __init__(self, folder: Path) -> None:
        self.port = free_port()
        certificate, key = write_certificate(folder)
        command = [
            *(find_redis_server(), "--bind", HOST, "--port", 0, "--save", ""),
            *("--tls-port", self.port, "--tls-cert-file", certificate, "--tls-key-file", key),
            *("--tls-auth-clients", "no", "--requirepass", PASSWORD),
        ]
        # It ignores SIGXFSZ as Python does, so `limit_files` fails its writes but spares it.
        super().__init__("redis", command, folder, restore_signals=False)
        address = f":{quote(PASSWORD, safe='')}@{HOST}:{self.port}"
        self.url = f"rediss://{address}/1?ssl_ca_certs={certificate}"

    def start(self) -> None:
        super().start()
        self.wait_until(self._answers)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Takes snapshots as a stock Redis does, and so refuses all writes after one has failed."""
        with self.client() as client:
            client.config_set("save", "1 1")
            yield
            self.wait_until(self._answers)
            client.config_set("save", "")
            self.wait_until(lambda: not client.info()["rdb_bgsave_in_progress"])
        self.log.with_name("dump.rdb").unlink(missing_ok=True)

    def client(self) -> redis.Redis:
        return redis.Redis.from_url(self.url, socket_timeout=5)

    def _answers(self) -> bool:
        with suppress(redis.RedisError), self.client() as client:
            return bool(client.ping())
        return False


def postgres_program(name: str) -> str:
    """Debian keeps the server's programs off PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    if found := shutil.which(name) or (debian and debian[-1]):
        return str(found)
    raise FileNotFoundError(f"Install PostgreSQL, or put its `{name}` on PATH.")


def write_certificate(folder: Path) -> tuple[Path, Path]:
    """Writes a self-signed certificate for HOST, and its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, HOST)])
    now, day = datetime.now(UTC), timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(HOST))])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + 30 * day)
        .add_extension(address, critical=False)
        .sign(key, hashes.SHA256())
    )
    paths, pem = (folder / "certificate.pem", folder / "key.pem"), serialization.Encoding.PEM
    paths[0].write_bytes(certificate.public_bytes(pem))
    paths[1].touch(0o600)
    paths[1].write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return paths
