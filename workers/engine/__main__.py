"""The engine's process: `python -P -m workers.engine '<bus.engine.Launch as JSON>'`."""

import os
import signal
import sys

import msgspec

from bus.engine import Launch
from bus.logs import start_logging
from bus.secret import Secret, SecretError
from workers.engine.errors import StartupError
from workers.engine.startup.status import StatusLine
from workers.machine.engine_extra import missing_engine_modules

CANNOT_START = 3  # This exit code tells the worker that an immediate restart would not help.

_QUIET_LIBRARIES = {
    "TOKENIZERS_PARALLELISM": "false",  # the model needs every core
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
    "GRPC_VERBOSITY": "ERROR",
}


def main() -> int:
    status = StatusLine()

    def stop_at_once(*_: object) -> None:
        status.report("stopping")
        os._exit(0)

    # Until the engine serves, there is nothing to finish.
    signal.signal(signal.SIGTERM, stop_at_once)
    signal.signal(signal.SIGINT, stop_at_once)
    start_logging("engine")
    for name, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    exit_code = 0
    try:
        _start(status)
    except* (StartupError, SecretError) as refusals:
        status.report("failed", str(refusals.exceptions[0]))
        exit_code = CANNOT_START
    return exit_code


def _start(status: StatusLine) -> None:
    try:
        launch = msgspec.json.decode("".join(sys.argv[1:]), type=Launch)
    except msgspec.DecodeError as error:
        raise StartupError(f"The argument must be a Launch as JSON: {error}.") from error
    secret = Secret.from_environment()
    redis_url = os.environ.get("REDIS_URL", "").strip()
    if not redis_url:
        raise StartupError("REDIS_URL is not set; give the engine the fleet's Redis.")
    if missing := missing_engine_modules():
        raise StartupError(
            f"An engine needs {', '.join(missing)}; run `pip install '.[engine]'` in the checkout."
        )

    # Each import is slower than the checks before it, and torch is the slowest.
    from workers.engine.startup.source import ModelSource

    source = ModelSource(launch.placement.model, lambda *news: status.report("downloading", *news))
    folder = source.fetch_description()

    from workers.engine.server import serve
    from workers.engine.startup.loading import load_engine

    engine, vocabulary = load_engine(launch, folder, source, status, secret.engine_token)
    serve(engine, vocabulary, launch, status, redis_url, secret)


if __name__ == "__main__":
    sys.exit(main())
