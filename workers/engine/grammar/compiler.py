"""Compile a grammar, and follow a reply through it token by token."""

import json
from collections.abc import Iterator
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from workers.engine.errors import RequestError
from workers.engine.text.vocabulary import Vocabulary

# The library's own limits bound the work of compiling, and of each mask.
_LIMITS = LLParserLimits(verbose_errors=False)


class Matcher:
    """A sampler's constraint. Once it has failed, it allows nothing."""

    def __init__(self, matcher: LLMatcher, param: str) -> None:
        self._matcher = matcher
        self._param = param

    def copy(self) -> Self:
        return type(self)(self._matcher.deep_copy(), self._param)

    def masks(self, draft: list[int]) -> Iterator[NDArray[np.int32]]:
        matcher = self._matcher.deep_copy() if draft else self._matcher
        for token in (None, *draft):
            if token is not None:
                matcher.consume_token(token)
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                return
            yield np.frombuffer(mask, np.int32)

    def advance(self, token: int) -> bool:
        return self._matcher.consume_token(token) and self._matcher.is_stopped()

    def raise_if_failed(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0].rpartition("JSON schema: ")[2]
            raise RequestError(
                f"The JSON schema in '{self._param}' cannot be enforced ({cause[:300]}); "
                "simplify it.",
                param=self._param,
                code="invalid_json_schema",
            )


class GrammarCompiler:
    """Compiles grammars for one tokenizer. Building it holds the GIL, so it is built at start."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._tokenizer = vocabulary.tokenizer
        ends = sorted(vocabulary.end_tokens) or None
        self._trie: LLTokenizer | None
        try:
            self._trie = LLTokenizer(self._tokenizer.to_str(), n_vocab=vocab_size, eos_token=ends)
        except ValueError:  # The tokenizer is not byte-level, and has no byte fallback.
            self._trie = None

    def token_bytes(self, token: int) -> bytes:
        """A token's own bytes, which may be part of a character."""
        if self._trie:
            return self._trie.decode_bytes([token])
        text: str = self._tokenizer.decode([token], skip_special_tokens=False)
        return text.encode()

    def marker(self, text: str) -> str:
        """The grammar's term for `text`: a token id for a special token, or else a literal."""
        token = self._tokenizer.token_to_id(text)
        special = self._trie and token is not None and self._trie.is_special_token(token)
        return f"<[{token}]>" if special else json.dumps(text)

    def compile(self, lark: str, param: str) -> Matcher:
        """Compiles a Lark grammar. llguidance releases the GIL meanwhile."""
        if self._trie is None:
            raise RequestError.unsupported(f"'{param}' with this model's tokenizer", param)
        matcher = Matcher(LLMatcher(self._trie, lark, log_level=0, limits=_LIMITS), param)
        list(matcher.masks([]))  # some grammars fail only here
        matcher.raise_if_failed()
        return matcher
