"""The last logits of recent prompts, so that an exact repeat needs no forward pass."""

import hashlib
from collections import OrderedDict

from ace_kernels.sampling import Logits
from workers.engine.scheduling.sequence import Sequence

MAX_BYTES = 32 << 20


class LogitsCache:
    """An LRU cache of prompts' last logits. A hit also needs the whole prompt in the tree."""

    def __init__(self) -> None:
        self._logits: OrderedDict[tuple[str, bytes], Logits] = OrderedDict()

    def put(self, sequence: Sequence, logits: Logits) -> None:
        if sequence.keeps_prompt:
            self._logits[_key(sequence)] = logits.copy()
            while len(self._logits) * logits.nbytes > MAX_BYTES:
                self._logits.popitem(last=False)

    def get(self, sequence: Sequence) -> Logits | None:
        if sequence.num_output_tokens or not sequence.keeps_prompt:
            return None
        key = _key(sequence)
        logits = self._logits.get(key)
        if logits is not None:
            self._logits.move_to_end(key)
        return logits


def _key(sequence: Sequence) -> tuple[str, bytes]:
    return sequence.reuse.namespace, hashlib.sha256(sequence.tokens.data).digest()
