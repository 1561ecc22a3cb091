"""A process of the rig: it can be killed or frozen with all its children, and started again."""

import socket
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil

T = TypeVar("T")


def free_port(host: str = "127.0.0.1") -> int:
    with socket.create_server((host, 0)) as probe:
        port: int = probe.getsockname()[1]
        return port


def until(condition: Callable[[], T | None], what: str, seconds: float = 240) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds:.0f} s for {what}.")
        time.sleep(0.2)
    return result


def alive(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """The processes that still run. Zombies do not count."""
    running = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


def for_each(processes: Iterable[psutil.Process], act: Callable[[psutil.Process], object]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            act(process)


@contextmanager
def frozen(processes: Sequence[psutil.Process]) -> Iterator[None]:
    """Suspends processes. Their sockets stay open and silent, as on a machine that has hung."""
    for_each(processes, psutil.Process.suspend)
    try:
        yield
    finally:
        for_each(processes, psutil.Process.resume)


class Process:
    def __init__(self, name: str, command: Sequence[object], folder: Path, **options: Any) -> None:
        self.name = name
        self.log = folder / f"{name}.log"
        self._command = [str(word) for word in command]
        self._options: dict[str, Any] = {"cwd": folder, "stdin": subprocess.DEVNULL} | options

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()

    def start(self) -> None:
        with self.log.open("a") as log:
            self._popen = subprocess.Popen(self._command, stdout=log, stderr=log, **self._options)

    @property
    def running(self) -> bool:
        return self._popen.poll() is None

    def process_tree(self) -> list[psutil.Process]:
        """This process, then its descendants."""
        if not self.running:
            return []
        process = psutil.Process(self._popen.pid)
        return [process, *process.children(recursive=True)]

    def kill(self) -> None:
        """Sends SIGKILL to the whole process tree, so that nothing shuts down cleanly."""
        for_each(
            self.process_tree(), psutil.Process.suspend
        )  # so that none starts another meanwhile
        for_each(self.process_tree(), psutil.Process.kill)
        self._popen.wait()

    def limit_files(self, size: str) -> None:
        """Makes every write past this offset fail, as on a full disk. Linux only."""
        for process in self.process_tree():
            command = ["prlimit", f"--pid={process.pid}", f"--fsize={size}:"]
            limited = subprocess.run(command, capture_output=True, text=True, **self._options)
            if limited.returncode and process.is_running():
                raise RuntimeError(limited.stderr)

    def wait_until(self, condition: Callable[[], object]) -> None:
        until(lambda: not self.running or condition(), f"{self.name} to start")
        if not self.running:
            raise RuntimeError(f"{self.name} did not start:\n{self.log.read_text()[-4000:]}")
