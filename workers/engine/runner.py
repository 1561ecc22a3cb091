"""Run steps on the model, in the order given, and turn what it samples into each one's results.

The model's thread launches a step. On a GPU it goes straight on to the next, and a second thread
waits for the results. Each sequence's grammar is used by one of the two at a time.
"""

import logging
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ace_kernels import Chunk, Pools
from ace_kernels.sampling import DISCARDED, Masks, Samples
from ace_kernels.steps import Steps, sampled_in
from workers.engine.models import Model
from workers.engine.models.sampling_check import checked_steps
from workers.engine.sampling.sampler import empty_masks
from workers.engine.scheduling.sequence import Sequence
from workers.engine.scheduling.step import SequenceResult, Step, StepOutput

Chunks = dict[Sequence, Chunk]

log = logging.getLogger(__name__)


# A thread that wants the GIL from the busy event loop gets it after this long. Python's 5 ms would
# be half of a step.
GIL_SWITCH_SECONDS = 0.0005


def _running_future() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()  # so that no waiter can cancel it
    return future


@dataclass(slots=True)
class Launched:
    step: Step
    # Done once the model's thread has little more Python to run for this step, or must wait.
    has_started: Future[None] = field(default_factory=_running_future)
    output: Future[StepOutput] = field(default_factory=_running_future)
    last_rows: dict[Sequence, int] = field(default_factory=dict)  # of logits, for those who sample
    has_failed: bool = False  # If so, its output is set before the next step is launched.

    def mark_started(self) -> None:
        if not self.has_started.done():
            self.has_started.set_result(None)


class ModelRunner:
    def __init__(self, model: Model, pools: Pools, steps: Steps | None = None) -> None:
        self.model = model
        self.pools = pools
        self._steps = steps or checked_steps(model, pools)
        self._vocab_size = model.config.vocab_size
        self._model_thread = ThreadPoolExecutor(1, "model")
        self._results_thread = ThreadPoolExecutor(1, "results")
        sys.setswitchinterval(GIL_SWITCH_SECONDS)

    def launch(self, step: Step, before: Launched | None) -> Launched:
        """`before` is the step that was running when this one was planned."""
        launched = Launched(step)
        if not self._steps.queued:
            launched.mark_started()
        self._model_thread.submit(_reporting_errors, launched, self._run, before)
        return launched

    def _run(self, launched: Launched, before: Launched | None) -> None:
        launched.step.copies()
        chunks = _with_first_tokens(launched.step, before)
        read = self._queue(launched, chunks, before)
        launched.mark_started()
        if read is None:
            launched.output.set_result(self._run_one_by_one(launched, before))
        elif self._steps.queued and not launched.has_failed:
            self._results_thread.submit(_reporting_errors, launched, _deliver, read)
        else:
            _deliver(launched, read)

    def _run_one_by_one(self, launched: Launched, before: Launched | None) -> StepOutput:
        """So that only the request at fault fails."""
        _output_of(before)  # The device will no longer hold its tokens.
        output: StepOutput = {}
        for sequence, chunk in _with_first_tokens(launched.step, before).items():
            read = self._queue(launched, {sequence: chunk}, before)
            output |= read() if read else {sequence: None}
        return output

    def _queue(
        self, launched: Launched, chunks: Chunks, before: Launched | None
    ) -> Callable[[], StepOutput] | None:
        """Returns a function that waits for the results, or None if the chunks should run apart."""
        if not chunks:
            return dict
        step, draws, prompt_ends, rows = launched.step, [], [], 0
        for sequence, chunk in chunks.items():
            if chunk.logits:
                draws.append(step.draws[sequence])
                rows += chunk.logits
                launched.last_rows[sequence] = rows - 1
                if chunk.start < sequence.prompt_tokens:
                    prompt_ends.append(rows - 1)
        has_begun = False
        try:
            self._steps.forward(list(chunks.values()), draws)
            has_begun = True
            samples = self._steps.sample(self._masks(launched, chunks, before), prompt_ends)
        except Exception as error:
            log.exception("A step of %d requests failed", len(chunks))
            self._steps.drain()
            # KV can be computed twice, but not a recurrent state.
            has_begun |= not isinstance(error, ValueError)
            if len(chunks) > 1 and not (has_begun and any(c.state for c in chunks.values())):
                return None
            launched.has_failed = True
            return lambda: dict.fromkeys(chunks)
        return partial(_results, step, chunks, samples, before)

    def _masks(self, launched: Launched, chunks: Chunks, before: Launched | None) -> Masks | None:
        """A grammar needs the last step's tokens. The forward pass runs while this waits."""
        masked = [each for each in chunks if each.sampler.rules.masked and chunks[each].logits]
        if not masked:
            return None
        launched.mark_started()
        step, earlier, row = launched.step, _output_of(before), 0
        masks = empty_masks(sum(chunks[each].logits for each in masked), self._vocab_size)
        for sequence in masked:
            latest = step.draws[sequence].latest
            if not _is_void(sequence, step, earlier):
                sequence.sampler.fill_masks(masks[row : row + len(latest)], latest[1:].tolist())
            row += len(latest)
        return masks


def _reporting_errors(launched: Launched, work: Callable[..., None], argument: object) -> None:
    """An error outside a step's own handling, such as a lost device, ends the engine's loop."""
    try:
        work(launched, argument)
    except BaseException as error:
        launched.output.set_exception(error)
        launched.mark_started()


def _deliver(launched: Launched, read: Callable[[], StepOutput]) -> None:
    launched.output.set_result(read())


def _output_of(launched: Launched | None) -> StepOutput:
    return launched.output.result() if launched else {}


def _is_void(sequence: Sequence, step: Step, earlier: StepOutput) -> bool:
    if sequence not in step.follows:
        return False
    result = earlier.get(sequence)
    return not (result and result.as_expected)


def _with_first_tokens(step: Step, before: Launched | None) -> Chunks:
    """Gives each chunk that follows another the token that the other samples.

    Once that step has ended, as it always has on a CPU, void chunks are known and left out.
    Until then, the device takes each token from its own memory.
    """
    if before is None:
        return step.chunks
    if not before.output.done():
        for sequence, row in before.last_rows.items():
            if sequence in step.follows:
                step.chunks[sequence].tokens[0] = sampled_in(row)
        return step.chunks
    earlier = before.output.result()
    chunks = {s: chunk for s, chunk in step.chunks.items() if not _is_void(s, step, earlier)}
    for sequence in step.follows & chunks.keys():
        if (result := earlier[sequence]) and result.samples:
            chunks[sequence].tokens[0] = result.samples[-1].token
    return chunks


def _results(
    step: Step, chunks: Chunks, wait: Callable[[], Samples], before: Launched | None
) -> StepOutput:
    samples, earlier = wait(), _output_of(before)
    output: StepOutput = {}
    row = 0
    for sequence, chunk in chunks.items():
        if not _is_void(sequence, step, earlier):
            output[sequence] = _result(sequence, chunk, samples, row)
        elif (result := earlier.get(sequence)) and result.num_computed_tokens == chunk.start:
            # The reply had ended. Its last token now has KV, and a recurrent state stands after it.
            output[sequence] = SequenceResult(chunk.start + 1, [], as_expected=False)
        row += chunk.logits
    return output


def _result(
    sequence: Sequence, chunk: Chunk, samples: Samples, first_row: int
) -> SequenceResult | None:
    """Takes the chunk's tokens, up to the first that ends the reply or differs from the draft."""
    taken, stops = [], False
    for row in range(first_row, first_row + chunk.logits):
        if stops or samples.tokens[row] == DISCARDED:
            break
        sampled = sequence.sampler.take(samples, row)
        if sampled is None:
            return None
        taken.append(sampled)
        stops = sequence.stops_at(sampled)
    unused = chunk.logits - len(taken)
    logits = samples.logits.get(first_row) if taken else None
    return SequenceResult(chunk.end - unused, taken, not (stops or unused), logits)
