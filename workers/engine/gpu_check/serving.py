"""Serve requests with the engine's own loop, scheduler and cache, as its clients would see them."""

import asyncio
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ace_kernels import FULL
from ace_kernels.batch import Indices
from bus.cache import Flow
from workers.engine.cache.config import CacheConfig
from workers.engine.cache.prefix_cache import PrefixCache
from workers.engine.cache.reuse_limits import ReuseLimits
from workers.engine.engine import Engine
from workers.engine.gpu_check import aims
from workers.engine.gpu_check.limits import Work, least_seconds
from workers.engine.gpu_check.rig import PLAIN, Formats, Rig, Rows, milliseconds
from workers.engine.runner import ModelRunner
from workers.engine.sampling.sampler import Sampler, SamplingParams
from workers.engine.scheduling.config import SchedulerConfig
from workers.engine.scheduling.sequence import Sequence

SETTINGS = {"greedy": SamplingParams(temperature=0), "sampled": SamplingParams(0.7, top_p=0.9)}
MAX_TOKENS = 4096  # No stream gets so far: each is ended when its case has been timed.

Row = tuple[str, str, str]  # The case, its result, and that as a share of the card's limit.


def rows(rig: Rig, formats: Formats, *, read_once: bool = True) -> Rows:
    """Without `read_once`, only the case that it changes."""
    backend, _ = rig.backend(rig.timed, formats)
    backend.tuning = replace(
        backend.tuning, shared_prefixes=backend.tuning.shared_prefixes and read_once
    )
    model = rig.model(rig.timed, formats, backend)
    slots = {FULL: rig.sizes.pool_tokens}
    pools = model.new_pools(slots)
    # Random weights repeat themselves, and drafts would count that as speed.
    config = replace(
        SchedulerConfig.of("cuda", speculation=False), max_prefill_tokens=rig.sizes.chunk_tokens
    )
    cache = PrefixCache(pools, CacheConfig(slots, step_tokens=config.max_prefill_tokens))
    engine = Engine(ModelRunner(model, pools), cache, config)
    cases = _Cases(rig, formats, engine)
    with asyncio.Runner() as runner:
        if read_once:
            for streams in rig.sizes.streams:
                for name in SETTINGS:
                    yield str(formats), *runner.run(cases.serve(cases.decode(streams, name)))
        yield str(formats), *runner.run(cases.serve(cases.shared_prefix(read_once=read_once)))
        if read_once:
            yield str(formats), *runner.run(cases.serve(cases.cached_first_token()))
            yield str(formats), *runner.run(cases.serve(cases.cold_prompt()))
    if "fallback" in model.backend:
        raise ArithmeticError(f"the engine ran on {model.backend}")


class _Stream:
    """One request, and the times at which its tokens arrived."""

    def __init__(self, prompt: Indices, setting: str, max_tokens: int) -> None:
        self.sequence = Sequence(
            prompt,
            max_tokens=max_tokens,
            end_tokens=frozenset(),
            sampler=Sampler(SETTINGS[setting]),
            reuse=ReuseLimits("check:check", limit=sys.maxsize),
            flow=Flow(),
        )
        self.arrivals: list[float] = []
        self._arrived = asyncio.Event()

    async def read(self, engine: Engine) -> None:
        with engine.submit(self.sequence) as next_output:
            finish = None
            while finish is None:
                _, finish = await next_output()
                self.arrivals.append(time.perf_counter())
                self._arrived.set()

    async def reaches(self, tokens: int) -> None:
        while len(self.arrivals) < tokens:
            self._arrived.clear()
            await self._arrived.wait()


class _Cases:
    def __init__(self, rig: Rig, formats: Formats, engine: Engine) -> None:
        self._rig = rig
        self._sizes = rig.sizes
        self._formats = formats
        self._engine = engine
        self._random = np.random.default_rng(0)
        self._prefix = self._prompt(rig.sizes.context)

    async def serve(self, case: Awaitable[Row]) -> Row:
        async with asyncio.TaskGroup() as group:  # An engine that fails ends the case too.
            loop = group.create_task(self._engine.run())
            row = await case
            await self._engine.wait_until_drained()
            loop.cancel()
        return row

    async def decode(self, streams: int, setting: str) -> Row:
        prompts = [self._prompt(self._sizes.new_tokens) for _ in range(streams)]
        rate, share = await self._steady_decode(prompts, setting, shared=0)
        self._record(aims.decode_rate(streams, setting), rate)
        return f"{streams} stream{'s' * (streams > 1)}, {setting}", f"{rate:,.0f} tok/s", share

    async def shared_prefix(self, *, read_once: bool) -> Row:
        streams, shared = self._sizes.sharing_streams, len(self._prefix)
        await self._first_token(self._prefix)
        prompts = [self._after_prefix() for _ in range(streams)]
        rate, share = await self._steady_decode(prompts, "greedy", shared)
        self._record(aims.SHARED if read_once else aims.UNSHARED, rate)
        case = f"{streams} streams on a shared prefix of {shared:,}"
        return case if read_once else f"{case}, read by each", f"{rate:,.0f} tok/s", share

    async def cached_first_token(self) -> Row:
        cached, new = len(self._prefix), self._sizes.new_tokens
        times = [
            await self._first_token(self._after_prefix(), cached) for _ in range(self._sizes.rounds)
        ]
        seconds = statistics.median(times)
        share = self._share(Work(new, 1, cached + new, new * (cached + new / 2)), seconds)
        return (
            f"First token, {new} new after {cached:,} cached",
            f"{milliseconds(seconds)} ms",
            share,
        )

    async def cold_prompt(self) -> Row:
        tokens = self._sizes.long_context
        async with self._running([self._prompt(self._sizes.new_tokens)], "greedy") as [beside]:
            await self._first_token(self._prompt(self._sizes.chunk_tokens))  # It may compile.
            before = len(beside.arrivals) - 1
            seconds = await self._first_token(self._prompt(tokens))
        gap = max((b - a for a, b in pairwise(beside.arrivals[before:])), default=seconds)
        result = f"{milliseconds(seconds)} ms; the stream's longest gap is {milliseconds(gap)} ms"
        share = self._share(Work(tokens, 1, tokens, tokens**2 / 2), seconds)
        return f"First token, {tokens:,} cold, beside a stream", result, share

    async def _steady_decode(
        self, prompts: list[Indices], setting: str, shared: int
    ) -> tuple[float, str]:
        """Tokens a second, from when every stream has begun, and their share of the limit."""
        count, steps = len(prompts), self._sizes.steps
        async with self._running(prompts, setting) as streams:
            (start, tokens_before), *_, (end, tokens) = await self._step_ends(steps + 1)
        if tokens - tokens_before < count * steps:
            raise ArithmeticError("a stream fell behind the others")
        _require_cached(streams, shared)
        seconds = (end - start) / steps
        context = statistics.mean(each.sequence.length for each in streams) - steps / 2
        work = Work(count, count, shared + count * (context - shared), count * context)
        return count / seconds, self._share(work, seconds)

    async def _step_ends(self, steps: int) -> list[tuple[float, int]]:
        """When each of the next steps ends, and the tokens generated by then. Readers may lag."""
        engine = self._engine
        ends: asyncio.Queue[tuple[float, int]] = asyncio.Queue()
        engine.on_change = lambda: ends.put_nowait(
            (time.perf_counter(), engine.scheduler.generated_tokens)
        )
        return [await ends.get() for _ in range(steps)]

    @asynccontextmanager
    async def _running(self, prompts: list[Indices], setting: str) -> AsyncIterator[list[_Stream]]:
        """Streams that all have a token, and are ended on leaving."""
        room = min(MAX_TOKENS, self._engine.max_model_len - len(prompts[0]))
        streams = [_Stream(prompt, setting, room) for prompt in prompts]
        async with asyncio.TaskGroup() as group:
            readers = [group.create_task(each.read(self._engine)) for each in streams]
            for stream in streams:
                await stream.reaches(1)
            yield streams
            for reader in readers:
                reader.cancel()

    async def _first_token(self, prompt: Indices, cached: int = 0) -> float:
        stream, start = _Stream(prompt, "greedy", 1), time.perf_counter()
        await stream.read(self._engine)
        _require_cached([stream], cached)
        return stream.arrivals[0] - start

    def _prompt(self, tokens: int) -> Indices:
        return self._random.integers(self._engine.vocab_size, size=tokens, dtype=np.int32)

    def _after_prefix(self) -> Indices:
        return np.concatenate([self._prefix, self._prompt(self._sizes.new_tokens)])

    def _share(self, work: Work, seconds: float) -> str:
        return f"{least_seconds(self._rig, self._formats, work) / seconds:.0%}"

    def _record(self, name: str, figure: float) -> None:
        if self._formats == PLAIN:
            self._rig.figures[name] = figure


def _require_cached(streams: list[_Stream], tokens: int) -> None:
    least = min(each.sequence.cached_tokens for each in streams)
    if least < tokens:
        raise ArithmeticError(
            f"a request reused {least:,} tokens of the {tokens:,} that were cached"
        )
