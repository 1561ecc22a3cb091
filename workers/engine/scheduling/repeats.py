"""The last logits of recent prompts, so that an exact repeat needs no forward pass."""

import hashlib
from collections import OrderedDict

from workers.engine.sampling.top_k_top_p import Logits
from workers.engine.scheduling.sequence import Sequence

MOST_BYTES = 32 << 20


class Repeats:
    """Logits alone are no hit: the tree must also hold the whole prompt, for the reply."""

    def __init__(self) -> None:
        self._logits: OrderedDict[tuple[str, bytes], Logits] = OrderedDict()

    def remember(self, sequence: Sequence, logits: Logits) -> None:
        if sequence.keeps_prompt:
            self._logits[_key(sequence)] = logits.copy()
            while len(self._logits) * logits.nbytes > MOST_BYTES:
                self._logits.popitem(last=False)

    def recall(self, sequence: Sequence) -> Logits | None:
        if sequence.replied or not sequence.keeps_prompt:
            return None
        if (logits := self._logits.get(key := _key(sequence))) is not None:
            self._logits.move_to_end(key)
        return logits


def _key(sequence: Sequence) -> tuple[str, bytes]:
    return sequence.scope.namespace, hashlib.sha256(sequence.tokens.data).digest()
