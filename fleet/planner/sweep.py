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
from dataclasses import replace

import msgspec
from msgspec import Struct, structs

from fleet.planner.scenarios import AgentSearch, Scenario, changes_to
from gateway.simulator import Outcome, Setup, Trace, TraceError, read_trace, simulate
from gateway.simulator.batching_engine import H100, Slowness

MAX_REQUESTS = 100_000
MAX_BLOCKS = 10_000_000
_STEPS_PER_SEARCH = 10  # a search for agents takes about as long as this many replays


class SweepJob(Struct, frozen=True):
    block_tokens: int
    setups: tuple[Setup, ...] = ()  # none: only read the trace
    today: Setup | None = None  # the scenarios begin from it, or else from the first setup
    today_requests: int = 0  # the last of the trace, which that very fleet served
    ttft_limit_seconds: float | None = None
    slowness: Slowness = H100


class Refusal(Struct, frozen=True, tag=True):
    reason: str


class Summary(Struct, frozen=True, tag=True):
    requests: int
    prompt_tokens: int
    distinct_tokens: int
    ceiling: float  # the hit rate if nothing were ever evicted
    longest_tokens: int  # of a prompt and its reply


class SweepProgress(Struct, frozen=True, tag=True):
    share: float


class Point(Struct, frozen=True, tag=True):
    engines: int
    capacity_tokens: int
    hit_rate: float
    imbalance: float


class TodayReplayed(Struct, frozen=True, tag=True):
    hit_rate: float


class Done(Struct, frozen=True, tag=True):
    pass


Message = Refusal | Summary | SweepProgress | Point | Scenario | TodayReplayed | Done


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
        known = sum(1 for _ in itertools.takewhile(seen.__contains__, request.blocks.tolist()))
        seen.update(request.kept_blocks.tolist())
        prompt_tokens += request.prompt_tokens
        found = min(known * trace.block_tokens, request.prompt_tokens)
        cached_tokens += max(found, request.precached_tokens)
    return Summary(
        len(trace.requests),
        prompt_tokens,
        distinct_tokens=len(seen) * trace.block_tokens,
        ceiling=cached_tokens / max(1, prompt_tokens),
        longest_tokens=max(each.prompt_tokens + each.reply_tokens for each in trace.requests),
    )


def _send(message: Message) -> None:
    print(msgspec.json.encode(message).decode(), flush=True)


class _Sweep:
    """Sends the quickest results first. A scenario is sent again once its agents are counted."""

    def __init__(self, job: SweepJob, trace: Trace) -> None:
        self._job = job
        self._trace = trace
        base = first = job.setups[0]
        if job.today:
            base = replace(job.today, policy=first.policy, routing=first.routing)
        self._changes = changes_to(base)
        searches = len(self._changes) if job.ttft_limit_seconds else 0
        replays = bool(job.today_requests) + len(self._changes) + len(job.setups)
        self._done, self._steps = 0, replays + _STEPS_PER_SEARCH * searches

    def run(self) -> None:
        job, trace = self._job, self._trace
        if job.today and job.today_requests:
            served = replace(trace, requests=trace.requests[-job.today_requests :])
            _send(TodayReplayed(self._replay(served, job.today).total.hit_rate))
        scenarios = []
        for change, setup in self._changes.items():
            sizes = setup.engines, setup.capacity_tokens, setup.host_tokens
            scenarios.append(Scenario(change, *sizes, self._replay(trace, setup).total.hit_rate))
            _send(scenarios[-1])
        for setup in job.setups:
            run = self._replay(trace, setup)
            _send(Point(setup.engines, setup.capacity_tokens, run.total.hit_rate, run.imbalance))
        if job.ttft_limit_seconds:
            search = AgentSearch(trace, job.ttft_limit_seconds, job.slowness, self._report)
            for scenario in scenarios:
                if carried := search.carried(self._changes[scenario.change]):
                    _send(structs.replace(scenario, **carried._asdict()))
                self._done += _STEPS_PER_SEARCH
        _send(Done())

    def _replay(self, trace: Trace, setup: Setup) -> Outcome:
        """Where today's fleet sent its own requests is known, so that is not simulated."""
        if setup == self._job.today and len(trace.requests) == self._job.today_requests:
            setup = replace(setup, routing="recorded")
        outcome = simulate(trace, setup, lambda done: self._report(done / len(trace.requests)))
        self._done += 1
        return outcome

    def _report(self, share_of_step: float = 0.0) -> None:
        _send(SweepProgress((self._done + share_of_step) / self._steps))


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    job = msgspec.json.decode(sys.argv[1], type=SweepJob)
    try:
        trace = read_trace(sys.stdin.buffer, job.block_tokens, MAX_REQUESTS, MAX_BLOCKS)
    except TraceError as error:
        _send(Refusal(str(error)))
        return
    _send(summarize(trace))
    if job.setups:
        os.nice(10)  # engines may share this machine
        _Sweep(job, trace).run()


if __name__ == "__main__":
    main()
