"""Run a request's choices, and read each one's tokens as reasoning, content and tool calls."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, field

from workers.engine.engine import Engine
from workers.engine.errors import RequestError
from workers.engine.grammar.compiler import Matcher
from workers.engine.outputs import Output
from workers.engine.sampling.sampler import SampledToken
from workers.engine.scheduling.sequence import FinishReason, Sequence
from workers.engine.text.detokenizer import Detokenizer
from workers.engine.text.reasoning import ReasoningParser
from workers.engine.text.stop_strings import StopStrings
from workers.engine.tools.call_format import ToolCallDelta
from workers.engine.tools.parser import ToolCallParser


@dataclass(slots=True)
class Delta:
    """What one token added to one choice."""

    index: int
    sampled: SampledToken | None  # None for an end token, which is no part of the text
    reasoning: str
    content: str
    calls: list[ToolCallDelta]
    finish_reason: str | None
    stop_reason: str | int | None  # the request's stop string or stop token that was met


@dataclass(slots=True)
class Choice:
    index: int
    sequence: Sequence
    matcher: Matcher | None
    _: KW_ONLY
    end_tokens: Collection[int]
    stop_tokens: Collection[int]  # the end tokens that the request named
    detokenizer: Detokenizer
    reasoning_parser: ReasoningParser
    calls: ToolCallParser | None
    stop_strings: StopStrings  # read only the content: no reasoning, and no call
    tokens: int = 0
    reasoning_tokens: int = 0
    _running: ExitStack = field(default_factory=ExitStack)
    _next_output: Callable[[], Awaitable[Output]] = field(init=False)

    def start(self, engine: Engine) -> None:
        self._next_output = self._running.enter_context(engine.submit(self.sequence))

    def stop(self) -> None:
        self._running.close()

    async def next_deltas(self) -> list[Delta]:
        """Waits for a token, and takes with it those that have come since."""
        try:
            deltas, sequence = [self.read(*await self._next_output())], self.sequence
            while self.tokens < sequence.num_output_tokens and not (
                deltas[-1].finish_reason or sequence.ended
            ):
                deltas.append(self.read(*await self._next_output()))
        except RequestError as error:
            if self.matcher and error.status == 500:
                self.matcher.raise_if_failed()
            raise
        if deltas[-1].finish_reason:
            self.stop()
        return deltas

    def read(self, sampled: SampledToken, finish: FinishReason | None) -> Delta:
        self.tokens += 1
        is_end = sampled.token in self.end_tokens
        text = "" if is_end else self.detokenizer.add(sampled.token)
        if finish:
            text += self.detokenizer.finish()
        last = finish is not None

        was_thinking = self.reasoning_parser.stage == "inside"
        reasoning, content = self.reasoning_parser.add(text, last=last)
        self.reasoning_tokens += was_thinking or self.reasoning_parser.stage == "inside"
        calls: list[ToolCallDelta] = []
        if self.calls:
            content, calls = self.calls.add(content, last=last)
        content = self.stop_strings.add(content, self.tokens, flush=last or bool(calls))
        stop_string = self.stop_strings.matched or None

        reason: str | None = "stop" if stop_string else finish
        if self.calls:
            called = self.calls.done or (self.calls.calls and reason == "stop")
            if called and not self.calls.cut:
                reason = "tool_calls"
        stop_reason = sampled.token if sampled.token in self.stop_tokens else stop_string
        return Delta(
            self.index, None if is_end else sampled, reasoning, content, calls, reason, stop_reason
        )


async def generate(engine: Engine, choices: list[Choice]) -> AsyncGenerator[list[Delta]]:
    """Yields every choice's deltas as they come. Closing the generator aborts the rest."""
    pending: set[asyncio.Task[list[Delta]]] = set()
    try:
        for choice in choices:  # no await in this loop, so that all share one prefill
            choice.start(engine)
        if len(choices) == 1:
            while not (deltas := await choices[0].next_deltas())[-1].finish_reason:
                yield deltas
            yield deltas
            return
        pending = {asyncio.create_task(choice.next_deltas()) for choice in choices}
        while pending:
            done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for deltas in sorted((task.result() for task in done), key=lambda each: each[0].index):
                if not deltas[-1].finish_reason:
                    pending.add(asyncio.create_task(choices[deltas[0].index].next_deltas()))
                yield deltas
            pending -= done
    finally:
        for task in pending:
            if not task.cancel() and not task.cancelled():
                task.exception()  # retrieved, so that asyncio does not log it again
        for choice in reversed(choices):
            choice.stop()
