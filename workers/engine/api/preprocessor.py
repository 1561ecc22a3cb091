"""Parse, tokenize and compile a request's body into the sequences that will answer it."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

from bus.cache import Flow
from workers.engine.api.choice import Choice
from workers.engine.api.prompts import Prompt, PromptBuilder
from workers.engine.api.protocol import BaseRequest, ChatRequest, CompletionRequest, parse
from workers.engine.cache.reuse_limits import ReuseLimits
from workers.engine.errors import RequestError
from workers.engine.grammar.builder import GrammarBuilder
from workers.engine.grammar.compiler import GrammarCompiler, Matcher
from workers.engine.grammar.relax import compile_relaxed
from workers.engine.sampling.sampler import Sampler, SamplingParams
from workers.engine.scheduling.sequence import Sequence
from workers.engine.text.detokenizer import Detokenizer
from workers.engine.text.reasoning import ReasoningParser
from workers.engine.text.stop_strings import StopStrings
from workers.engine.text.vocabulary import GenerationDefaults, Vocabulary
from workers.engine.tools.allowed_tools import AllowedTools
from workers.engine.tools.parser import ToolCallParser

T = TypeVar("T")

# Up to these body sizes, doing the work in place is faster than handing it to a thread.
_INLINE_PARSE_BYTES = 256 << 10
_INLINE_TOKENIZE_BYTES = 2 << 10


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    request: BaseRequest
    choices: list[Choice]
    echo: str


class Preprocessor:
    def __init__(self, vocabulary: Vocabulary, vocab_size: int, max_model_len: int) -> None:
        self.compiler = GrammarCompiler(vocabulary, vocab_size)
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self._prompts = PromptBuilder(vocabulary, vocab_size, max_model_len)
        self._format, self._tags = call_format, tags = (
            self._prompts.call_format,
            self._prompts.reasoning_tags,
        )
        reasons = (
            tags.open in vocabulary.template.source or tags.close in vocabulary.template.source
        )
        self._grammars = GrammarBuilder(
            call_format, tags if reasons else None, self.compiler.marker
        )
        self._reasoning_markers = vocabulary.added([tags.open, tags.close])
        self._all_markers = self._reasoning_markers | vocabulary.added(call_format.separators)
        self._start_tags = vocabulary.added(call_format.start_tags)
        are_tokens = len(self._start_tags) == len(call_format.start_tags)
        self._can_suppress_calls = are_tokens and not call_format.start_tag_optional
        # One thread, so that a flood of hard schemas takes one core at most.
        self._grammar_thread = ThreadPoolExecutor(1, "grammar")

    async def prepare(
        self, kind: type[ChatRequest | CompletionRequest], body: bytes, *, alone: bool
    ) -> PreparedRequest:
        """Slow work runs on a thread, unless this is the only open request (`alone`)."""
        small = len(body) <= _INLINE_PARSE_BYTES
        request = await _run(lambda: parse(body, kind, self._prompts.refuse_oversize), small)
        allowed = request.allowed_tools()
        if isinstance(request, ChatRequest) and allowed is None and not self._can_suppress_calls:
            request.tools = None  # A model that is shown tools would call them in its content.
        prompt = self._cached_prompt(request) if small else None
        if prompt is None:
            inline = len(body) <= _INLINE_TOKENIZE_BYTES or (alone and small)
            prompt = await _run(lambda: self._prompt(request), inline)
        matchers: list[Matcher] = []
        if request.schema() is not None or (allowed and allowed.needs_grammar):
            loop = asyncio.get_running_loop()
            matchers = await loop.run_in_executor(
                self._grammar_thread, self._matchers, request, allowed, prompt
            )
        return PreparedRequest(
            request, self._choices(request, allowed, prompt, matchers), self._echo(request)
        )

    def _cached_prompt(self, request: ChatRequest | CompletionRequest) -> Prompt | None:
        if isinstance(request, CompletionRequest):
            return None
        return self._prompts.cached_chat(
            request.messages, request.template_variables(), request.directive
        )

    def _prompt(self, request: ChatRequest | CompletionRequest) -> Prompt:
        if isinstance(request, CompletionRequest):
            return self._prompts.completion(request.only_prompt(), request.directive)
        if request.documents and "documents" not in self._vocabulary.template.source:
            raise RequestError.unsupported("'documents' with this chat template", "documents")
        return self._prompts.chat(request.messages, request.template_variables(), request.directive)

    def _echo(self, request: ChatRequest | CompletionRequest) -> str:
        if not (request.echo and isinstance(request, CompletionRequest)):
            return ""
        prompt = request.only_prompt()
        return prompt if isinstance(prompt, str) else self._vocabulary.tokenizer.decode(prompt)

    def _matchers(
        self, request: BaseRequest, allowed: AllowedTools | None, prompt: Prompt
    ) -> list[Matcher]:
        schema, forced = request.schema(), bool(allowed and allowed.required)
        param = "tools" if schema is None or forced else "response_format"
        for name in ("min_tokens", "ignore_eos", "continue_final_message"):
            # Every grammar stops at EOS.
            clashes = schema is not None or forced or name == "ignore_eos"
            if getattr(request, name, None) and clashes:
                raise RequestError.unsupported(f"'{name}' in a reply that '{param}' shapes", name)

        def compile_grammar(tools: AllowedTools | None) -> Matcher:
            return self.compiler.compile(self._grammars.write(schema, tools, prompt.stage), param)

        first = (
            compile_relaxed(allowed, compile_grammar, self.compiler)
            if allowed
            else compile_grammar(None)
        )
        return [first, *(first.copy() for _ in range(1, request.n or 1))]

    def _choices(
        self,
        request: BaseRequest,
        allowed: AllowedTools | None,
        prompt: Prompt,
        matchers: list[Matcher],
    ) -> list[Choice]:
        sampling, max_tokens = self._sampling(request, allowed), self._max_tokens(request, prompt)
        stop_tokens = frozenset(request.stop_token_ids or ())
        ends = stop_tokens if request.ignore_eos else stop_tokens | self._vocabulary.end_tokens
        directive = request.directive
        reuse = ReuseLimits.of(
            directive, prompt.mark_depths, prompt.header_depth, prompt.settled_depth
        )
        flow = directive.flow._replace(tenant=directive.tenant) if directive else Flow()
        is_chat = isinstance(request, ChatRequest)
        continues = not is_chat or getattr(request, "continue_final_message", None)
        after = int(prompt.tokens[-1]) if continues else None
        markers = self._all_markers if allowed else self._reasoning_markers if is_chat else None
        schemas = {tool.name: tool.parameters for tool in allowed.tools} if allowed else {}
        stops = request.stop_strings() if request.schema() is None else []  # JSON is never cut

        choices: list[Choice] = []
        for index in range(request.n or 1):
            if index and request.seed is not None:
                sampling = replace(sampling, seed=request.seed + index)
            matcher = matchers[index] if matchers else None
            sequence = Sequence(
                prompt.tokens,
                max_tokens=max_tokens,
                end_tokens=ends,
                sampler=Sampler(sampling, ends, matcher),
                reuse=reuse,
                flow=flow,
                parent=choices[0].sequence if choices else None,
            )
            choice = Choice(
                index,
                sequence,
                matcher,
                end_tokens=ends,
                stop_tokens=stop_tokens,
                detokenizer=Detokenizer(self._vocabulary.tokenizer, after, markers),
                reasoning_parser=ReasoningParser(self._tags, prompt.stage),
                calls=ToolCallParser(self._format, schemas, parallel=allowed.parallel)
                if allowed
                else None,
                stop_strings=StopStrings(stops, sampling.min_tokens),
            )
            choices.append(choice)
        return choices

    def _sampling(self, request: BaseRequest, allowed: AllowedTools | None) -> SamplingParams:
        for name in ("logit_bias", "stop_token_ids"):
            token = max(getattr(request, name) or [0])
            if token >= self._vocab_size:
                message = f"'{name}' holds token {token}; the last is {self._vocab_size - 1}."
                raise RequestError(message, param=name)
        biases = request.logit_bias or {}
        if allowed is None and getattr(request, "tools", None):  # tool_choice is "none"
            biases = biases | dict.fromkeys(self._start_tags, -math.inf)
        chosen = {
            name: value
            for source in (self._vocabulary.defaults, request)
            for name in GenerationDefaults.__struct_fields__
            if (value := getattr(source, name)) is not None
        }
        return SamplingParams(
            **chosen,
            logit_bias=biases,
            min_tokens=request.min_tokens or 0,
            seed=request.seed,
            top_logprobs=request.num_top_logprobs(),
        )

    def _max_tokens(self, request: BaseRequest, prompt: Prompt) -> int:
        room = self._max_model_len - len(prompt.tokens)
        asked = request.max_completion_tokens or request.max_tokens
        most = min(room, asked or self._vocabulary.max_new_tokens or room)
        if (request.min_tokens or 0) > most:
            message = f"'min_tokens' is over the {most} tokens that this reply may have; lower it."
            raise RequestError(message, param="min_tokens")
        return most


async def _run(work: Callable[[], T], inline: bool) -> T:
    return work() if inline else await asyncio.to_thread(work)
