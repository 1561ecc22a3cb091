"""The engine's loop: schedule, run, record.

All bookkeeping happens on the event loop, so none of it needs a lock. Only the model runs on
another thread, and meanwhile the loop sends the last step's tokens and takes new requests.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from workers.engine.cache.prefix_cache import PrefixCache
from workers.engine.errors import RequestError
from workers.engine.runner import Runner, Sampled
from workers.engine.scheduling.scheduler import Limits, Scheduler, Step
from workers.engine.scheduling.sequence import FinishReason, Sequence

Output = tuple[int, FinishReason | None]

# A step takes every core, and the threads and processes that carry a token would wait behind it.
FIRST_TOKEN_HEAD_START_SECONDS = 0.002


class Engine:
    def __init__(self, runner: Runner, limits: Limits) -> None:
        self.cache = PrefixCache(runner.pool.pages)
        self.scheduler = Scheduler(self.cache, limits)
        self.runner = runner
        self.vocab_size = runner.model.config.vocab_size
        self.max_model_len = min(runner.model.config.max_model_len, self.cache.capacity)
        self.on_change: Callable[[], None] = lambda: None  # called when the cache may have changed
        self._outputs: dict[Sequence, asyncio.Queue[Output | RequestError]] = {}
        self._arrival = asyncio.Event()
        self._model_thread = ThreadPoolExecutor(1, "model")

    async def run(self) -> None:
        while await self._arrival.wait():
            self._arrival.clear()
            while await self.step():
                self.on_change()
                if self._lone_request_just_began():
                    await asyncio.sleep(FIRST_TOKEN_HEAD_START_SECONDS)

    async def step(self) -> bool:
        """False if there was nothing to do."""
        step = self.scheduler.schedule()
        if not step.chunks:
            return False
        loop = asyncio.get_running_loop()
        sampled = await loop.run_in_executor(self._model_thread, self.runner.run, step)
        self._record(step, sampled)
        return True

    @contextmanager
    def submit(self, sequence: Sequence) -> Iterator[Callable[[], Awaitable[Output]]]:
        """Yields a function that waits for the next token. Leaving the block aborts the request."""
        self.scheduler.add(sequence)
        outputs = self._outputs[sequence] = asyncio.Queue()
        self._arrival.set()

        async def next_output() -> Output:
            if isinstance(output := await outputs.get(), RequestError):
                raise output
            return output

        try:
            yield next_output
        finally:
            del self._outputs[sequence]
            self.scheduler.remove(sequence)
            self.on_change()

    def fail_all(self, message: str) -> None:
        for sequence in self._outputs:
            self._fail(sequence, RequestError(message, status=503))

    def _record(self, step: Step, sampled: Sampled) -> None:
        for sequence, chunk in step.chunks.items():
            if sequence not in self.scheduler.running:  # aborted while the step ran
                continue
            if sequence not in sampled:  # more of its prompt is to come
                self.scheduler.advance(sequence, chunk)
            elif (token := sampled[sequence]) is None:
                self._fail(sequence, RequestError("The model failed on this request.", status=500))
            else:
                self.scheduler.advance(sequence, chunk)
                if finish_reason := sequence.append(token):
                    self.scheduler.remove(sequence)
                self._outputs[sequence].put_nowait((token, finish_reason))

    def _lone_request_just_began(self) -> bool:
        return [each.length - each.prompt_tokens for each in self._outputs] == [1]

    def _fail(self, sequence: Sequence, error: RequestError) -> None:
        self.scheduler.remove(sequence)
        self._outputs[sequence].put_nowait(error)
