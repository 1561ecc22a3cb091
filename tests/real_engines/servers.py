"""Real engines as child processes on loopback."""

import os
import signal
import subprocess
from contextlib import suppress
from urllib.request import urlopen

from tests.parts import free_port, listens, wait_for

WINDOW = 1024
START_SECONDS = 600
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
}


class Server:
    def __init__(self, dialect, command, log, environment=()):
        self.dialect = dialect
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self._command = [*map(str, command), "--host", "127.0.0.1", "--port", str(self._port)]
        self._log = log
        self._environment = os.environ | dict(environment)

    def start(self):
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                self._command,
                env=self._environment,
                cwd=self._log.parent,  # vLLM would take our `kernels` for Hugging Face's
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_for(self._is_up, START_SECONDS)

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        wait_for(lambda: not listens(self._port))

    def serve(self):
        """The body of a fixture."""
        try:
            self.start()
            yield self
        finally:
            self.stop()

    def _is_up(self):
        assert self._process.poll() is None, self._log.read_text()[-3000:]
        with suppress(OSError), urlopen(f"{self.url}/health", timeout=5):
            return True
        return False


def vllm(executable, model_folder, log):
    command = [executable, "serve", model_folder, "--served-model-name", "smol"]
    command += ["--max-model-len", WINDOW, "--dtype", "float32", "--enforce-eager"]
    command += ["--enable-prompt-tokens-details"]
    command += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    return Server("vllm", command, log, VLLM_ENVIRONMENT)


def llama_server(executable, gguf_file, log):
    command = [executable, "--model", gguf_file, "--ctx-size", WINDOW, "--parallel", 1]
    return Server("llamacpp", [*command, "--threads", 1, "--jinja"], log)
