"""Turn text into token ids, without tokenizing again the pieces that were seen before."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

from workers.engine.text.lru_cache import LruCache
from workers.engine.text.splitter import TextSplitter

CACHE_BYTES = 32 << 20
_SLICE_CHARACTERS = 16_384


@dataclass(frozen=True, slots=True)
class Encoded:
    ids: NDArray[np.int32]
    ends: NDArray[np.int32]  # for each token, the offset in the text at which it ends


class Encoder:
    """Tokenizes piece by piece, with the same ids as tokenizing the whole text. Thread-safe.

    Pieces are remembered under a namespace, or not at all if that is None.
    """

    def __init__(self, tokenizer: Tokenizer, template_text: str) -> None:
        self._tokenizer = tokenizer
        self._splitter = TextSplitter(tokenizer, template_text)
        self._cache = LruCache[Encoded](CACHE_BYTES)
        sample = tokenizer.encode("a")
        own = [at for at, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        first, last = (own[0], own[-1] + 1) if own else (len(sample), len(sample))
        self._opening = np.array(sample.ids[:first], np.int32)
        self._closing = np.array(sample.ids[last:], np.int32)

    def encode_plain(self, text: str, namespace: Hashable) -> Encoded:
        """Encodes with the tokens that the tokenizer adds, such as a beginning-of-text token."""
        inner = self.encode_rendered(text, namespace)
        opening, closing = self._opening, self._closing
        ends = [np.zeros_like(opening), inner.ends, np.full_like(closing, len(text))]
        return Encoded(np.concatenate([opening, inner.ids, closing]), np.concatenate(ends))

    def encode_rendered(self, text: str, namespace: Hashable) -> Encoded:
        spans = self._splitter.spans(text)
        texts = [text[start:end] for start, end in spans]
        known = {each: piece for each in texts if (piece := self._cache.get(namespace, each))}
        new = [each for each in dict.fromkeys(texts) if each not in known]
        for each, encoding in zip(new, self._tokenize(new), strict=True):
            piece = known[each] = _arrays(encoding)
            if namespace is not None:
                self._cache.put(namespace, each, piece, each.__sizeof__() + 2 * piece.ids.nbytes)
        pieces = [known[each] for each in texts]
        starts = np.array([start for start, _ in spans], np.int32)
        shifts = starts.repeat([len(piece.ids) for piece in pieces])
        return Encoded(
            np.concatenate([piece.ids for piece in pieces]),
            np.concatenate([piece.ends for piece in pieces]) + shifts,
        )

    def estimate_past(self, text: str, limit: int) -> int | None:
        """If `text` is far over `limit` tokens, about how many it has. Reads only its start."""
        if len(text) < 8 * limit:
            return None
        tokens = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            end = min(start + _SLICE_CHARACTERS, len(text))
            tokens += len(self._tokenize([text[start:end]])[0])
            if tokens > 2 * limit and end < len(text):
                return tokens * len(text) // end
        return None

    def estimate(self, data: memoryview) -> int:
        """About how many tokens some UTF-8 has, going by its start."""
        sample = bytes(data[:_SLICE_CHARACTERS])
        return len(self._tokenize([sample.decode(errors="ignore")])[0]) * len(data) // len(sample)

    def _tokenize(self, texts: list[str]) -> list[Encoding]:
        # Unlike `encode`, the batch form lets other threads run meanwhile.
        return self._tokenizer.encode_batch(texts, add_special_tokens=False) if texts else []


def _arrays(encoding: Encoding) -> Encoded:
    ends = np.array([end for _, end in encoding.offsets], np.int32)
    return Encoded(np.array(encoding.ids, np.int32), np.maximum.accumulate(ends))
