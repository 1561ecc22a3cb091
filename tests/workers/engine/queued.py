"""A device for the bench's model that, like a GPU, runs a step some time after its launch."""

import threading
from collections import deque
from dataclasses import replace

from ace_kernels.sampling import sample

PATIENCE_SECONDS = 0.003  # for the next launch, which may never come


class QueuedSteps:
    """A step runs as late as it can: when its results are awaited, and the next is launched."""

    queued = True

    def __init__(self, model, pools):
        self._model, self._pools = model, pools
        self._queue = deque()
        self._sampled = []
        self._change = threading.Condition()

    def forward(self, chunks, draws):
        self._model.refuse_poison(chunks)
        # As an upload does, this copies all that the host may go on to change.
        chunks = [replace(chunk, tokens=chunk.tokens.copy()) for chunk in chunks]
        rows = [chunk.tokens[-chunk.logits :] for chunk in chunks if chunk.logits]
        draws = [
            replace(draw, earlier=draw.earlier.copy(), latest=latest)
            for draw, latest in zip(draws, rows, strict=True)
        ]
        self._forward = chunks, draws

    def sample(self, masks, keep):
        results = []
        with self._change:
            self._queue.append((*self.__dict__.pop("_forward"), masks, keep, results))
            self._change.notify_all()

        def wait():
            with self._change:
                self._change.wait_for(lambda: results or len(self._queue) > 1, PATIENCE_SECONDS)
                while not results:
                    self._run_one()
            return results[0]

        return wait

    def drain(self):
        with self._change:
            while self._queue:
                self._run_one()

    def _run_one(self):
        chunks, draws, masks, keep, results = self._queue.popleft()
        for chunk in chunks:
            if chunk.tokens[0] < 0:
                chunk.tokens[0] = max(self._sampled[-1 - chunk.tokens[0]], 0)
        results.append(sample(self._model.forward(chunks, self._pools).numpy(), draws, masks, keep))
        self._sampled = results[0].tokens
