"""A subprocess that reads and replays a trace, so that control's processes are not slowed.

It takes a SweepJob as its argument and the trace as its input, and prints a line for each message.
"""

import itertools
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from msgspec import Struct

from gateway.simulator import Setup, Trace, TraceError, read_trace, simulate

MAX_REQUESTS = 100_000
MAX_BLOCKS = 10_000_000


class SweepJob(Struct, frozen=True):
    block_tokens: int
    setups: tuple[Setup, ...] = ()  # none: only read the trace


class Refusal(Struct, frozen=True, tag=True):
    reason: str


class Summary(Struct, frozen=True, tag=True):
    requests: int
    prompt_tokens: int
    distinct_tokens: int
    ceiling: float  # the hit rate if nothing were ever evicted


class SweepProgress(Struct, frozen=True, tag=True):
    share: float


class Point(Struct, frozen=True, tag=True):
    engines: int
    capacity_tokens: int
    hit_rate: float
    imbalance: float


Message = Refusal | Summary | SweepProgress | Point


@contextmanager
def run_sweep(job: SweepJob, trace: bytes) -> Iterator[Iterator[Message]]:
    """Runs the subprocess and yields its messages. It ends with the block, or with its parent."""
    command = [sys.executable, "-P", "-m", __name__, msgspec.json.encode(job).decode()]
    with tempfile.TemporaryFile() as file:
        file.write(trace)
        file.seek(0)
        with subprocess.Popen(command, stdin=file, stdout=subprocess.PIPE) as process:
            try:
                yield map(msgspec.json.Decoder(Message).decode, process.stdout or ())
            finally:
                process.kill()


def summarize(trace: Trace) -> Summary:
    seen: set[int] = set()
    prompt_tokens = cached_tokens = 0
    for request in trace.requests:
        blocks = request.blocks.tolist()
        known = sum(1 for _ in itertools.takewhile(seen.__contains__, blocks))
        seen.update(blocks)
        prompt_tokens += request.prompt_tokens
        cached_tokens += min(known * trace.block_tokens, request.prompt_tokens)
    ceiling = cached_tokens / max(1, prompt_tokens)
    return Summary(len(trace.requests), prompt_tokens, len(seen) * trace.block_tokens, ceiling)


def _send(message: Message) -> None:
    print(msgspec.json.encode(message).decode(), flush=True)


def _replay(trace: Trace, setup: Setup, done: int, total: int) -> Point:
    def report_progress(served: int) -> None:
        _send(SweepProgress((done + served / len(trace.requests)) / total))

    outcome = simulate(trace, setup, report_progress)
    return Point(setup.engines, setup.capacity_tokens, outcome.total.hit_rate, outcome.imbalance)


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    job = msgspec.json.decode(sys.argv[1], type=SweepJob)
    try:
        trace = read_trace(sys.stdin.buffer, job.block_tokens, MAX_REQUESTS, MAX_BLOCKS)
    except TraceError as error:
        _send(Refusal(str(error)))
        return
    _send(summarize(trace))
    os.nice(10)  # engines may share this machine
    for done, setup in enumerate(job.setups):
        _send(_replay(trace, setup, done, len(job.setups)))


if __name__ == "__main__":
    main()
