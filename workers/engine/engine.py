"""The engine's loop: schedule, run, record.

All bookkeeping happens on the event loop, so none of it needs a lock. The model and the samplers
run on a thread of their own. Meanwhile the loop sends the last step's tokens, takes new requests
and, in steady decoding, plans the next step, so that the model goes straight on to it.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from ace_kernels.sampling.top_k_top_p import Logits
from workers.engine.cache.prefix_cache import PrefixCache
from workers.engine.errors import RequestError
from workers.engine.gc_control import GcController
from workers.engine.runner import ModelRunner
from workers.engine.sampling.sampler import SampledToken
from workers.engine.scheduling.config import SchedulerConfig
from workers.engine.scheduling.scheduler import Scheduler
from workers.engine.scheduling.sequence import FinishReason, Sequence
from workers.engine.scheduling.step import Step, StepOutput

Output = tuple[SampledToken, FinishReason | None]
Launched = tuple[Step, Future[StepOutput]]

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
        self._outputs: dict[Sequence, asyncio.Queue[Output | RequestError]] = {}
        self._work = asyncio.Event()
        self._model_thread = ThreadPoolExecutor(1, "model")
        self._ahead: Launched | None = None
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
            while await self.step():
                self.on_change()
                if self._only_request_has_one_token():
                    await asyncio.sleep(FIRST_TOKEN_HEAD_START_SECONDS)
            self.on_change()

    async def step(self) -> bool:
        """Runs one step. False if there was nothing to do."""
        began = time.perf_counter()
        if self._ahead:
            step, future = self._ahead
        else:
            self.gc.collect()
            step = self.scheduler.schedule()
            started = self._start_cached_prompts()
            if not step.chunks:
                step.copies()
                return started
            future = self._model_thread.submit(self.runner.run, step)
        self._ahead = self._launch_ahead(step, future)
        self._record(await asyncio.wrap_future(future))
        self.num_steps += 1
        prefilled = sum(len(chunk.tokens) - chunk.logits for chunk in step.chunks.values())
        self.cache.record_step(prefilled, time.perf_counter() - began)
        return True

    @contextmanager
    def submit(self, sequence: Sequence) -> Iterator[Callable[[], Awaitable[Output]]]:
        """Yields a function that waits for the next token. Leaving the block aborts the request."""
        self.scheduler.add(sequence)
        outputs = self._outputs[sequence] = asyncio.Queue()
        if sampled := self.scheduler.first_token_from_cache(sequence):
            outputs.put_nowait((sampled, None))
        self._work.set()

        async def next_output() -> Output:
            if isinstance(output := await outputs.get(), RequestError):
                raise output
            return output

        try:
            yield next_output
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

    def _launch_ahead(self, step: Step, future: Future[StepOutput]) -> Launched | None:
        if self.gc.due or not (ahead := self.scheduler.schedule_ahead(step)):
            return None
        return ahead, self._model_thread.submit(
            lambda: self.runner.run(ahead.after(future.result()))
        )

    def _start_cached_prompts(self) -> bool:
        cached = [sequence for sequence in self.scheduler.running if not sequence.pending]
        for sequence in cached:
            assert sequence.first_logits is not None, "Only a repeat has its last token cached."
            self._emit_first_tokens(sequence, sequence.first_logits)
        return bool(cached)

    def _record(self, results: StepOutput) -> None:
        for sequence, result in results.items():
            if result is None:
                self._emit(sequence, None)
                continue
            for sampled in result.samples:
                self._emit(sequence, sampled)
            self.scheduler.advance(sequence, result)
            if result.first_logits is not None:
                self._emit_first_tokens(sequence, result.first_logits)

    def _emit_first_tokens(self, sequence: Sequence, logits: Logits) -> None:
        try:
            sequences = self.scheduler.prompt_done(sequence, logits)
        except RequestError as refusal:
            self._fail(sequence, refusal)
        else:
            for each in sequences:
                self._emit(each, each.first_token or each.sampler.sampled(logits))

    def _emit(self, sequence: Sequence, sampled: SampledToken | None) -> None:
        if sampled is None:
            error = RequestError("The model failed on this request.", status=500)
            self._fail(sequence, error, failed=True)
            return
        wanted = not sequence.ended  # the request may have been aborted while the step ran.
        sent = sampled is sequence.first_token and not sequence.first_token_is_last
        reason = self.scheduler.append(sequence, sampled)
        if wanted and not sent:
            self._outputs[sequence].put_nowait((sampled, reason))

    def _fail(self, sequence: Sequence, error: RequestError, *, failed: bool = False) -> None:
        if not sequence.ended:
            self._outputs[sequence].put_nowait(error)
        self.scheduler.end(sequence, failed=failed)

    def _only_request_has_one_token(self) -> bool:
        return [sequence.num_output_tokens for sequence in self._outputs] == [1]
