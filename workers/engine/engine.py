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

from workers.engine.cache.prefix_cache import PrefixCache
from workers.engine.errors import RequestError
from workers.engine.gc_control import Garbage
from workers.engine.runner import Runner
from workers.engine.sampling.sampler import Pick
from workers.engine.sampling.top_k_top_p import Logits
from workers.engine.scheduling.limits import Limits
from workers.engine.scheduling.scheduler import Scheduler
from workers.engine.scheduling.sequence import FinishReason, Sequence
from workers.engine.scheduling.step import Outcome, Step

Output = tuple[Pick, FinishReason | None]
Launched = tuple[Step, Future[Outcome]]

# A step takes every core, and the threads and processes that carry a token would wait behind it.
FIRST_TOKEN_HEAD_START_SECONDS = 0.002
IDLE_SECONDS = 1.0  # without work, before each round of housekeeping


class Engine:
    def __init__(self, runner: Runner, cache: PrefixCache, limits: Limits) -> None:
        self.runner = runner
        self.cache = cache
        self.scheduler = Scheduler(cache, limits, refuse=self._fail)
        self.garbage = Garbage()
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
                self.garbage.collect(idle=True)
            self._work.clear()
            while await self.step():
                self.on_change()
                if self._lone_request_just_began():
                    await asyncio.sleep(FIRST_TOKEN_HEAD_START_SECONDS)
            self.on_change()

    async def step(self) -> bool:
        """False if there was nothing to do."""
        began = time.perf_counter()
        if self._ahead:
            step, future = self._ahead
        else:
            self.garbage.collect()
            step = self.scheduler.schedule()
            repeated = self._answer_repeats()
            if not step.chunks:
                step.copies()
                return repeated
            future = self._model_thread.submit(self.runner.run, step)
        self._ahead = self._launch_ahead(step, future)
        self._record(await asyncio.wrap_future(future))
        prefilled = sum(len(chunk.tokens) - chunk.logits for chunk in step.chunks.values())
        self.cache.step_took(prefilled, time.perf_counter() - began)
        return True

    @contextmanager
    def submit(self, sequence: Sequence) -> Iterator[Callable[[], Awaitable[Output]]]:
        """Yields a function that waits for the next token. Leaving the block aborts the request."""
        self.scheduler.add(sequence)
        outputs = self._outputs[sequence] = asyncio.Queue()
        if pick := self.scheduler.foresee(sequence):
            outputs.put_nowait((pick, None))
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

    async def settle(self) -> None:
        """Wait until the requests that have ended have handed their KV to the cache."""
        while self.scheduler.running:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    def _launch_ahead(self, step: Step, future: Future[Outcome]) -> Launched | None:
        if self.garbage.due or not (ahead := self.scheduler.schedule_ahead(step)):
            return None
        return ahead, self._model_thread.submit(
            lambda: self.runner.run(ahead.after(future.result()))
        )

    def _answer_repeats(self) -> bool:
        repeats = [sequence for sequence in self.scheduler.running if not sequence.pending]
        for sequence in repeats:
            assert sequence.first_logits is not None, "Only a repeat has its last token cached."
            self._begin(sequence, sequence.first_logits)
        return bool(repeats)

    def _record(self, outcome: Outcome) -> None:
        for sequence, progress in outcome.items():
            if progress is None:
                self._emit(sequence, None)
                continue
            for pick in progress.picks:
                self._emit(sequence, pick)
            self.scheduler.advance(sequence, progress)
            if progress.first_logits is not None:
                self._begin(sequence, progress.first_logits)

    def _begin(self, sequence: Sequence, logits: Logits) -> None:
        try:
            beginning = self.scheduler.prompt_done(sequence, logits)
        except RequestError as refusal:
            self._fail(sequence, refusal)
        else:
            for each in beginning:
                self._emit(each, each.first_pick or each.sampler.pick(logits))

    def _emit(self, sequence: Sequence, pick: Pick | None) -> None:
        if pick is None:
            error = RequestError("The model failed on this request.", status=500)
            self._fail(sequence, error, spoiled=True)
            return
        wanted = not sequence.ended  # It may have been aborted while the step ran.
        sent = pick is sequence.first_pick and not sequence.ends_at_once
        reason = self.scheduler.append(sequence, pick)
        if wanted and not sent:
            self._outputs[sequence].put_nowait((pick, reason))

    def _fail(self, sequence: Sequence, error: RequestError, *, spoiled: bool = False) -> None:
        if not sequence.ended:
            self._outputs[sequence].put_nowait(error)
        self.scheduler.end(sequence, spoiled=spoiled)

    def _lone_request_just_began(self) -> bool:
        return [sequence.replied for sequence in self._outputs] == [1]
