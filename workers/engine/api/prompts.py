"""Build a request's prompt: its token ids, and the token depth of each of its marks."""

import hashlib
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from bus.engine import CacheDirective
from workers.engine.errors import RequestError
from workers.engine.text.encoder import Encoded, Encoder
from workers.engine.text.escaping import Escaper
from workers.engine.text.lru_cache import LruCache
from workers.engine.text.messages import normalize_messages
from workers.engine.text.positions import mark_positions, settled_position
from workers.engine.text.reasoning import ReasoningStage, ReasoningTags
from workers.engine.text.template import Message
from workers.engine.text.vocabulary import Vocabulary
from workers.engine.tools.prompting import ToolTemplate

CACHE_BYTES = 4 << 20  # 500 prompts of 2,000 tokens, more than LogitsCache holds
# No prompt that fits takes more JSON than this, so a longer one is refused before it is decoded.
_SPARE_BYTES, _BYTES_PER_TOKEN = 1 << 20, 64


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: NDArray[np.int32]  # read-only: requests with the same prompt share it
    mark_depths: Sequence[int]  # for each mark, how many tokens lie wholly before it
    header_depth: int = sys.maxsize  # where the generation prompt begins
    stage: ReasoningStage = "after"  # whether the reply starts before, in or after reasoning
    settled_depth: int = 0  # up to here, a further question would change nothing; 0: unknown


class PromptBuilder:
    """Builds prompts that leave room for at least one output token. Thread-safe."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int, max_model_len: int) -> None:
        self._template = vocabulary.template
        self._with_tools = ToolTemplate(self._template, with_tools=True)
        self._without_tools = ToolTemplate(self._template, with_tools=False)
        self.call_format = self._with_tools.call_format
        self.reasoning_tags = ReasoningTags.of(self._template.source)
        written = "".join([self._template.source, *vocabulary.special_tokens.values()])
        self._encoder = Encoder(vocabulary.tokenizer, written)
        replayed = self.reasoning_tags.open, self.reasoning_tags.close
        self._escape = Escaper(vocabulary.tokenizer, written, kept=replayed).escape
        self._prompts = LruCache[Prompt](CACHE_BYTES)
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len

    def cached_chat(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        directive: CacheDirective | None,
    ) -> Prompt | None:
        """Returns the cached result of `chat`, if any. This costs one hash of the messages."""
        if directive is None or (namespace := _namespace(directive)) is None:
            return None
        return self._prompts.get(namespace, self._digest(messages, variables, directive))

    def chat(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        directive: CacheDirective | None,
    ) -> Prompt:
        template = self._with_tools if variables.get("tools") else self._without_tools
        normalized = template.inline_calls(self._escape(normalize_messages(messages)))
        texts = {name: variables[name] for name in ("tools", "documents") if name in variables}
        render = partial(template.render, variables={**variables, **self._escape(texts)})
        text = render(normalized)
        self._refuse_huge(text, "messages")
        namespace = _namespace(directive)
        encoded = self._encoder.encode_rendered(text, namespace)
        # A tokenizer may have added tokens that its model lacks, such as Gemma 3's for images.
        known = encoded.ids < self._vocab_size
        if not known.all():
            encoded = Encoded(encoded.ids[known], encoded.ends[known])
        self._check(encoded.ids, "messages")

        marks = directive.marks if directive and namespace else ()
        positions = mark_positions(marks, normalized, text, render) if marks else []
        header = template.header_of(text, variables)
        reasons = namespace and self.reasoning_tags.close in self._template.source
        settled = settled_position(normalized, text, render) if reasons else 0
        *depths, header_depth, settled_depth = _depths(
            encoded, [*positions, len(text) - len(header), settled]
        )
        begun = normalized[-1]["content"] if variables.get("continue_final_message") else ""
        stage = self.reasoning_tags.stage_after(header + begun)
        stage = "after" if begun and stage == "before" else stage
        prompt = Prompt(encoded.ids, depths, header_depth, stage, settled_depth)
        if directive and namespace:
            size = encoded.ids.nbytes + 40 * len(depths)
            self._prompts.put(namespace, self._digest(messages, variables, directive), prompt, size)
        return prompt

    def completion(self, prompt: str | list[int], directive: CacheDirective | None) -> Prompt:
        """In a prompt of token ids, a mark's offset counts tokens."""
        if isinstance(prompt, str):
            self._refuse_huge(prompt, "prompt")
            encoded = self._encoder.encode_plain(prompt, _namespace(directive))
        else:
            encoded = Encoded(
                np.array(prompt, np.int32), np.arange(len(prompt), dtype=np.int32) + 1
            )
        self._check(encoded.ids, "prompt")
        marks = directive.marks if directive else ()
        offsets = (len(prompt) if mark.offset is None else mark.offset for mark in marks)
        return Prompt(encoded.ids, _depths(encoded, list(accumulate(offsets, max))))

    def refuse_oversize(self, json: memoryview, param: str) -> None:
        if len(json) > _SPARE_BYTES + _BYTES_PER_TOKEN * self._max_model_len:
            tokens = self._encoder.estimate(json)
            raise RequestError.too_long(self._max_model_len, tokens, param, estimated=True)

    def _digest(
        self, messages: Sequence[Message], variables: Mapping[str, Any], directive: CacheDirective
    ) -> bytes:
        minute = int(time.time() // 60) if self._template.reads_clock else 0
        inputs = msgspec.json.encode((messages, variables, directive.marks, minute))
        return hashlib.sha256(inputs).digest()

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


def _namespace(directive: CacheDirective | None) -> tuple[str, str] | None:
    """The key under which tokenized text is cached: only requests that share KV share it."""
    if directive is None or directive.reuse_marks == 0:
        return None
    return directive.namespace, directive.tenant


def _depths(encoded: Encoded, positions: Sequence[int]) -> list[int]:
    depths: list[int] = np.searchsorted(encoded.ends, positions, side="right").tolist()
    return depths
