"""The engine's loop: schedule, run, record.

All bookkeeping happens on the event loop, so none of it needs a lock. While one step runs, the
loop plans and launches the next, sends the last one's tokens and takes new requests. So the device
goes straight from one step to the next.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from ace_kernels.sampling import Logits
from workers.engine.cache.prefix_cache import PrefixCache
from workers.engine.errors import RequestError
from workers.engine.gc_control import GcController
from workers.engine.outputs import WAKES_AT_ONCE, Delivery, Output, OutputQueue
from workers.engine.runner import Launched, ModelRunner
from workers.engine.sampling.sampler import SampledToken
from workers.engine.scheduling.config import SchedulerConfig
from workers.engine.scheduling.scheduler import Scheduler
from workers.engine.scheduling.sequence import Sequence
from workers.engine.scheduling.step import Step, StepOutput

# A step takes every core. This pause lets a first token reach the client before the next step.
FIRST_TOKEN_HEAD_START_SECONDS = 0.002
IDLE_SECONDS = 1.0  # idle time before each round of housekeeping


class Engine:
    def __init__(self, runner: ModelRunner, cache: PrefixCache, config: SchedulerConfig) -> None:
        self.runner = runner
        self.cache = cache
        self.scheduler = Scheduler(cache, config, refuse=self._fail)
        self.gc = GcController()
        self.num_steps = 0  # forward passes so far
        self.vocab_size = runner.model.config.vocab_size
        self.max_model_len = min(runner.model.config.max_model_len, cache.capacity)
        self.on_change: Callable[[], None] = lambda: None  # called when the cache may have changed
        self._outputs: dict[Sequence, OutputQueue] = {}
        self._delivery = Delivery()
        self._work = asyncio.Event()
        self._next: Launched | None = None
        cache.on_ready = self._work.set

    async def run(self) -> None:
        while True:
            try:
                async with asyncio.timeout(IDLE_SECONDS):
                    await self._work.wait()
            except TimeoutError:
                self.cache.idle()
                self.gc.collect(idle=True)
            self._work.clear()
            is_busy = True
            while is_busy:
                if self._only_first_token_is_on_its_way():
                    await asyncio.sleep(FIRST_TOKEN_HEAD_START_SECONDS)
                is_busy = await self.step()
                self.on_change()

    async def step(self) -> bool:
        """Completes a step, with the next launched behind it. False if there was nothing to do."""
        began, generated = time.perf_counter(), self.scheduler.generated_tokens
        current = self._next or self._launch(None)
        if current is None:
            self._delivery.wake(len(self._delivery))
            return self.scheduler.generated_tokens > generated
        self._next = self._launch(current)
        await self._deliver_during(current)
        self.gc.collect()
        self._record(current.step, await asyncio.wrap_future(current.output))
        self.num_steps += 1
        if current.step.has_prefill:
            prefilled = sum(len(each.tokens) - each.logits for each in current.step.chunks.values())
            self.cache.record_step(prefilled, time.perf_counter() - began)
        return True

    @contextmanager
    def submit(self, sequence: Sequence) -> Iterator[Callable[[], Awaitable[Output]]]:
        """Yields a function that waits for the next token. Leaving the block aborts the request."""
        self.scheduler.add(sequence)
        outputs = self._outputs[sequence] = OutputQueue()
        if sampled := self.scheduler.first_token_from_cache(sequence):
            self._emit(sequence, sampled)
        self._work.set()
        try:
            yield outputs.get
        finally:
            del self._outputs[sequence]
            self.scheduler.end(sequence)
            self._work.set()

    def fail_all(self, message: str) -> None:
        for sequence in self._outputs:
            self._fail(sequence, RequestError(message, status=503))
        self._work.set()

    async def wait_until_drained(self) -> None:
        """Wait until the requests that have ended have handed their KV to the cache."""
        while self.scheduler.running:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    def _launch(self, running: Launched | None) -> Launched | None:
        step = self.scheduler.schedule(running.step if running else None)
        launched = self.runner.launch(step, running) if step else None
        for sequence, logits in self.scheduler.take_repeats().items():
            self._begin_replies(sequence, sequence.sample_from(logits), logits)
        return launched

    async def _deliver_during(self, current: Launched) -> None:
        """Lets requests send their tokens, until all have or the step has ended."""
        if len(self._delivery) > WAKES_AT_ONCE:  # They would keep the GIL from the launch.
            await asyncio.wrap_future((self._next or current).has_started)
        self._delivery.wake(WAKES_AT_ONCE)
        while self._delivery and not current.output.done():
            await asyncio.sleep(0)
            self._delivery.wake(WAKES_AT_ONCE)

    def _record(self, step: Step, output: StepOutput) -> None:
        for sequence, chunk in step.chunks.items():
            if sequence not in output:
                self.scheduler.skip(sequence)
            elif (result := output[sequence]) is None:
                self._emit(sequence, None)
            elif result.first_logits is None:
                for sampled in result.samples:
                    self._emit(sequence, sampled)
                self.scheduler.advance(sequence, chunk, result)
            else:
                self.scheduler.advance(sequence, chunk, result)
                self._begin_replies(sequence, result.samples[0], result.first_logits)

    def _begin_replies(
        self, sequence: Sequence, first: SampledToken | None, logits: Logits
    ) -> None:
        """At the end of a prompt, gives its first token to the sequence and to each fork."""
        try:
            forks = self.scheduler.prompt_done(sequence, logits)
        except RequestError as refusal:
            forks = []
            self._fail(sequence, refusal)
        self._emit(sequence, first)
        for fork in forks:
            self._emit(fork, fork.sample_from(logits))

    def _emit(self, sequence: Sequence, sampled: SampledToken | None) -> None:
        if sampled is None:
            error = RequestError("The model failed on this request.", status=500)
            self._fail(sequence, error, failed=True)
            return
        wanted = not sequence.ended  # the request may have been aborted while the step ran.
        reason = self.scheduler.append(sequence, sampled)
        if wanted:
            at_once = reason is not None or sequence.num_output_tokens == 1
            self._delivery.put(self._outputs[sequence], (sampled, reason), at_once=at_once)

    def _fail(self, sequence: Sequence, error: RequestError, *, failed: bool = False) -> None:
        if not sequence.ended:
            self._delivery.put(self._outputs[sequence], error, at_once=True)
        self.scheduler.end(sequence, failed=failed)

    def _only_first_token_is_on_its_way(self) -> bool:
        if self._next or len(self._outputs) != 1:
            return False
        return next(iter(self._outputs)).num_output_tokens == 1
