"""Real engines as child processes on loopback, with their own prefix caches on."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

from benchmarks.rig.process import Process, free_port, until

START_SECONDS = 900
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "3",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "HF_HUB_OFFLINE": "1",
}


class Peer(Process):
    def __init__(
        self, dialect: str, command: Sequence[object], folder: Path, variables: Mapping[str, str]
    ) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        address = ["--host", "127.0.0.1", "--port", port]
        super().__init__(dialect, [*command, *address], folder, env={**os.environ, **variables})

    def start(self) -> None:
        super().start()
        try:
            until(self._answers, f"{self.name} to start", START_SECONDS)
        except BaseException:
            self.kill()
            raise

    def _answers(self) -> bool:
        if not self.running:
            raise RuntimeError(f"{self.name} ended:\n{self.log.read_text()[-4000:]}")
        with suppress(OSError), urlopen(f"{self.url}/health", timeout=5):
            return True
        return False


def vllm(executable: Path, model: Path, folder: Path, threads: int, *flags: object) -> Peer:
    command = [executable, "serve", model, "--served-model-name=smol"]
    command += ["--enable-prompt-tokens-details"]
    variables = VLLM_ENVIRONMENT | {"OMP_NUM_THREADS": str(threads)}
    return Peer("vllm", [*command, *flags], folder, variables)


def llama_server(executable: Path, gguf: Path, folder: Path, threads: int, *flags: object) -> Peer:
    command = [executable, "--model", gguf, "--threads", threads, "--jinja", *flags]
    return Peer("llamacpp", command, folder, {})
