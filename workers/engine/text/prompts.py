"""Build a request's prompt: its token ids, and the token depth of each of its marks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bus.engine import CacheDirective
from workers.engine.errors import RequestError
from workers.engine.text.encoder import Encoded, Encoder
from workers.engine.text.positions import mark_positions
from workers.engine.text.template import Message
from workers.engine.text.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: NDArray[np.int32]
    mark_depths: Sequence[int]  # for each mark, how many tokens lie wholly before it


class PromptBuilder:
    """Any thread may call it. A prompt that it returns leaves room for at least one token."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int, max_model_len: int) -> None:
        self._template = vocabulary.template
        written = "".join([self._template.source, *vocabulary.special_tokens.values()])
        self._encoder = Encoder(vocabulary.tokenizer, written)
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len

    def chat(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        directive: CacheDirective | None,
    ) -> Prompt:
        render = partial(self._template.render, variables=variables)
        text = render(messages)
        self._refuse_huge(text, "messages")
        keeps = directive is not None and directive.reuse_marks != 0
        namespace = directive.namespace if directive and keeps else None
        encoded = self._encoder.encode_rendered(text, namespace)
        self._check(encoded.ids, "messages")
        marks = directive.marks if directive and keeps else ()
        return _prompt(encoded, mark_positions(marks, messages, text, render) if marks else [])

    def completion(self, prompt: str | list[int], directive: CacheDirective | None) -> Prompt:
        """In a prompt of token ids, a mark's offset counts tokens."""
        if isinstance(prompt, str):
            self._refuse_huge(prompt, "prompt")
            encoded = self._encoder.encode_plain(prompt)
        else:
            encoded = Encoded(
                np.array(prompt, np.int32), np.arange(len(prompt), dtype=np.int32) + 1
            )
        self._check(encoded.ids, "prompt")
        marks = directive.marks if directive else ()
        offsets = (len(prompt) if mark.offset is None else mark.offset for mark in marks)
        return _prompt(encoded, list(accumulate(offsets, max)))

    def _refuse_huge(self, text: str, param: str) -> None:
        if tokens := self._encoder.estimate_past(text, self._max_model_len):
            raise RequestError.too_long(self._max_model_len, tokens, param, estimated=True)

    def _check(self, tokens: NDArray[np.int32], param: str) -> None:
        if len(tokens) >= self._max_model_len:
            raise RequestError.too_long(self._max_model_len, len(tokens), param)
        if len(tokens) == 0:
            raise RequestError(f"'{param}' is empty; send at least one token.", param=param)
        if tokens.max() >= self._vocab_size:
            raise RequestError(
                f"'{param}' holds token {tokens.max()}; the last is {self._vocab_size - 1}.",
                param=param,
            )


def _prompt(encoded: Encoded, positions: Sequence[int]) -> Prompt:
    return Prompt(encoded.ids, np.searchsorted(encoded.ends, positions, side="right").tolist())
