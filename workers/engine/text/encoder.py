"""Turn text into token ids, without tokenizing again the turns that were seen before."""

import re
import threading
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

MEMO_BYTES = 32 << 20
_ENTRY_BYTES = 600  # what Python spends on an entry, beside its text and arrays
_SLICE_CHARACTERS = 16_384


@dataclass(frozen=True, slots=True)
class Encoded:
    ids: NDArray[np.int32]
    ends: NDArray[np.int32]  # for each token, the offset in the text at which it ends


class Encoder:
    """Gives the ids that tokenizing the text whole would. Any thread may call it.

    A tokenizer never looks across a special token, so the text is cut before each one that the
    chat template writes, and the pieces are remembered.
    """

    def __init__(self, tokenizer: Tokenizer, template_text: str) -> None:
        self._tokenizer = tokenizer
        self._cuts = re.compile("|".join(map(re.escape, _cuts(tokenizer, template_text))) or "(?!)")
        self._memo: OrderedDict[tuple[str, str], Encoded] = OrderedDict()
        self._memo_bytes = 0
        self._lock = threading.Lock()

    def encode_plain(self, text: str) -> Encoded:
        """With what the tokenizer adds by itself, such as a beginning-of-text token."""
        return _arrays(self._tokenize(text, add_special_tokens=True))

    def encode_rendered(self, text: str, namespace: str | None) -> Encoded:
        """Pieces are remembered by namespace, so that timing tells nothing of another's prompts."""
        if namespace is None:
            return _arrays(self._tokenize(text))
        starts = [0, *(cut.start() for cut in self._cuts.finditer(text, 1))]
        spans = zip(starts, [*starts[1:], len(text)], strict=True)
        pieces = [(start, self._piece(namespace, text[start:end])) for start, end in spans]
        return Encoded(
            np.concatenate([piece.ids for _, piece in pieces]),
            np.concatenate([piece.ends + start for start, piece in pieces]),
        )

    def estimate_past(self, text: str, limit: int) -> int | None:
        """If `text` is far over `limit` tokens, about how many it has. Reads only its start."""
        if len(text) < 8 * limit:
            return None
        tokens = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            end = min(start + _SLICE_CHARACTERS, len(text))
            tokens += len(self._tokenize(text[start:end]))
            if tokens > 2 * limit and end < len(text):
                return tokens * len(text) // end
        return None

    def _piece(self, namespace: str, text: str) -> Encoded:
        key = (namespace, text)
        with self._lock:
            if known := self._memo.get(key):
                self._memo.move_to_end(key)
                return known
        piece = _arrays(self._tokenize(text))
        with self._lock:
            if self._memo.setdefault(key, piece) is piece:
                self._memo_bytes += _size(text, piece)
            while self._memo_bytes > MEMO_BYTES:
                (_, oldest_text), oldest = self._memo.popitem(last=False)
                self._memo_bytes -= _size(oldest_text, oldest)
        return piece

    def _tokenize(self, text: str, *, add_special_tokens: bool = False) -> Encoding:
        # Unlike `encode`, the batch form lets other threads run meanwhile.
        return self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]


def _cuts(tokenizer: Tokenizer, template_text: str) -> list[str]:
    """The template's special tokens that stand alone, whatever text comes before them."""
    added = tokenizer.get_added_tokens_decoder().values()
    tails = {token.content[i:] for token in added for i in range(1, len(token.content))}
    return [
        token.content
        for token in added
        if token.special
        and token.content in template_text
        and not (token.lstrip or token.single_word or token.normalized)
        and not any(token.content.startswith(t) or t.startswith(token.content) for t in tails)
    ]


def _arrays(encoding: Encoding) -> Encoded:
    ends = np.array([end for _, end in encoding.offsets], np.int32)
    return Encoded(np.array(encoding.ids, np.int32), np.maximum.accumulate(ends))


def _size(text: str, piece: Encoded) -> int:
    return _ENTRY_BYTES + text.__sizeof__() + piece.ids.nbytes + piece.ends.nbytes
