"""What one run of an engine is given, from its start to its exit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from bus.catalog import Placement
from bus.engine import Launch
from bus.link import Link
from bus.presence import EngineStatus
from bus.secret import Secret, SecretError
from workers.machine.devices import Devices
from workers.machine.kv_folders import has_disk_tier
from workers.models.queries import ReplicaModelReader
from workers.process.children import Children
from workers.process.log_tail import LogTail

GRACE_SECONDS = 40.0  # for running requests, then for peers that pull its cache
LONGEST_GRACE_SECONDS = GRACE_SECONDS + 25  # and then the cache is written to disk


def grace_seconds(placement: Placement) -> float:
    """How long an engine may take to stop, before it is killed."""
    return LONGEST_GRACE_SECONDS if has_disk_tier(placement) else GRACE_SECONDS


@dataclass(frozen=True)
class WorkerContext:
    """What all of a worker's engines share."""

    children: Children
    link: Link
    secret: Secret
    executables: Mapping[str, Path]
    devices: Devices
    allows_extra_args: bool = False

    def permitted_env(self, placement: Placement) -> dict[str, str]:
        """A deployment's variables. They and its `extra_args` can run any code as this user."""
        has_extras = placement.encrypted_env or placement.program_options.extra_args
        if has_extras and not self.allows_extra_args:
            raise CannotStart(
                f"Worker {placement.worker} takes no `extra_args` or `env`. "
                "Remove them, or start it with --allow-extra-args."
            )
        try:
            return self.secret.decrypt_mapping(placement.encrypted_env)
        except SecretError as error:
            raise CannotStart(f"Its `env` cannot be read. {error} Enter it again.") from None


@dataclass(frozen=True)
class RunContext:
    """What a runtime needs to start an engine's process, and to report its status."""

    launch: Launch
    worker: WorkerContext
    log_tail: LogTail
    report: Callable[[EngineStatus], None]
    env: Mapping[str, str]  # the deployment's own variables
    model_reader: ReplicaModelReader


class CannotStart(Exception):
    """An engine cannot start until an operator acts. The message says what to do."""
