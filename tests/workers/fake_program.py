"""Stands in for `vllm`, `sglang` or `llama-server`: a mock engine that notes how it was started.

The model's name sets its behaviour: `broken` exits while loading, `slow` answers slowly, and
`publishing` has a small cache and sends KV events.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

from tests.mock_engine import MockEngine
from tests.workers.kv_events.publishing_engine import PublishingEngine


def install(folder, name):
    """Writes an executable. Each start leaves `<pid>.json`; a file `hold` keeps it loading.

    A file `full` makes the next start run out of memory.
    """
    root = Path(__file__).parents[2]
    path = folder / name
    path.write_text(
        f"#!/bin/sh\nFAKE_HOME='{folder}' PYTHONPATH='{root}' "
        f"exec '{sys.executable}' -m tests.workers.fake_program \"$@\"\n"
    )
    path.chmod(0o755)
    return path


def starts(folder):
    notes = sorted(folder.glob("*.json"), key=lambda path: path.stat().st_mtime_ns)
    return [json.loads(path.read_text()) for path in notes]


async def main(arguments):
    home = Path(os.environ["FAKE_HOME"])
    files = {path.name: path.read_text() for path in Path().iterdir()}  # noqa: ASYNC240
    start = {"pid": os.getpid(), "arguments": arguments, "env": dict(os.environ), "files": files}
    draft = home / f"{os.getpid()}.part"
    draft.write_text(json.dumps(start))
    draft.rename(draft.with_suffix(".json"))
    print("settings:", os.environ.get("VLLM_API_KEY"), *files.values(), flush=True)
    if "broken" in arguments or (home / "broken").exists():
        sys.exit("ValueError: no such model\nUserWarning: 1 leaked semaphore\n  warnings.warn(")
    if (home / "full").exists():
        (home / "full").unlink()
        sys.exit("torch.OutOfMemoryError: CUDA out of memory.")
    print("weights:  10%|#   |\rweights:  40%|##  |", end="", file=sys.stderr, flush=True)
    while (home / "hold").exists():  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    port = int(arguments[arguments.index("--port") + 1])
    engine = MockEngine(port=port, token_seconds=0.3 if "slow" in arguments else 0)
    if "publishing" in arguments:
        engine = PublishingEngine.started_with(arguments)
    async with engine:
        print(flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
