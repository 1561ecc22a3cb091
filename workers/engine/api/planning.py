"""Turn a request's body into the choices that will answer it."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

from workers.engine.api.choice import Choice
from workers.engine.api.prompts import Prompt, PromptBuilder
from workers.engine.api.requests import ChatRequest, CompletionRequest, Request, parse
from workers.engine.cache.scope import Scope
from workers.engine.errors import RequestError
from workers.engine.grammar.matching import Lexicon, Matcher
from workers.engine.grammar.rules import Rules
from workers.engine.sampling.sampler import Sampler, Sampling
from workers.engine.scheduling.sequence import Sequence
from workers.engine.text.detokenizer import Detokenizer
from workers.engine.text.reasoning import ThoughtReader
from workers.engine.text.vocabulary import Defaults, Vocabulary
from workers.engine.tools.offer import Offer
from workers.engine.tools.reader import CallReader

T = TypeVar("T")

# Work on a body up to this size is quicker than the way to a thread and back.
_QUICK_TO_PARSE = 256 << 10
_QUICK_TO_TOKENIZE = 2 << 10


@dataclass(frozen=True, slots=True)
class Plan:
    request: Request
    choices: list[Choice]
    echo: str


class Planner:
    def __init__(self, vocabulary: Vocabulary, vocab_size: int, max_model_len: int) -> None:
        self.lexicon = Lexicon(vocabulary, vocab_size)
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self._prompts = PromptBuilder(vocabulary, vocab_size, max_model_len)
        self._form, self._tags = form, tags = self._prompts.form, self._prompts.thought_tags
        reasons = (
            tags.open in vocabulary.template.source or tags.close in vocabulary.template.source
        )
        self._rules = Rules(form, tags if reasons else None, self.lexicon.marker)
        self._thought_markers = vocabulary.added([tags.open, tags.close])
        self._all_markers = self._thought_markers | vocabulary.added(form.glue)
        self._opener = vocabulary.added([form.opener])
        self._can_bar_calls = bool(self._opener) and not form.opener_optional
        # One thread, so that a flood of hard schemas takes one core at most.
        self._compiler = ThreadPoolExecutor(1, "grammar")

    async def plan(
        self, kind: type[ChatRequest | CompletionRequest], body: bytes, *, alone: bool
    ) -> Plan:
        """Slow work goes to a thread, unless the call is `alone` and so holds up nobody."""
        small = len(body) <= _QUICK_TO_PARSE
        request = await _run(lambda: parse(body, kind, self._prompts.refuse_oversize), small)
        offer = request.offer()
        if isinstance(request, ChatRequest) and offer is None and not self._can_bar_calls:
            request.tools = None  # A model that is shown tools would call them in its content.
        prompt = self._recall(request) if small else None
        if prompt is None:
            quick = len(body) <= _QUICK_TO_TOKENIZE or (alone and small)
            prompt = await _run(lambda: self._prompt(request), quick)
        matchers: list[Matcher] = []
        if request.schema() is not None or (offer and offer.needs_grammar):
            loop = asyncio.get_running_loop()
            matchers = await loop.run_in_executor(
                self._compiler, self._matchers, request, offer, prompt
            )
        return Plan(request, self._choices(request, offer, prompt, matchers), self._echo(request))

    def _recall(self, request: ChatRequest | CompletionRequest) -> Prompt | None:
        if isinstance(request, CompletionRequest):
            return None
        return self._prompts.recall(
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

    def _matchers(self, request: Request, offer: Offer | None, prompt: Prompt) -> list[Matcher]:
        schema, forced = request.schema(), bool(offer and offer.required)
        param = "tools" if schema is None or forced else "response_format"
        for name in ("min_tokens", "ignore_eos", "continue_final_message"):
            clashes = schema is not None or forced or name == "ignore_eos"  # any grammar ends there
            if getattr(request, name, None) and clashes:
                raise RequestError.unsupported(f"'{name}' in a reply that '{param}' shapes", name)
        first = self.lexicon.compile(self._rules.write(schema, offer, prompt.stage), param)
        return [first, *(first.copy() for _ in range(1, request.n or 1))]

    def _choices(
        self, request: Request, offer: Offer | None, prompt: Prompt, matchers: list[Matcher]
    ) -> list[Choice]:
        sampling, max_tokens = self._sampling(request, offer), self._max_tokens(request, prompt)
        stop_tokens = frozenset(request.stop_token_ids or ())
        ends = stop_tokens if request.ignore_eos else stop_tokens | self._vocabulary.end_tokens
        scope = Scope.of(request.directive, prompt.mark_depths, header=prompt.header_depth)
        is_chat = isinstance(request, ChatRequest)
        continues = not is_chat or getattr(request, "continue_final_message", None)
        after = int(prompt.tokens[-1]) if continues else None
        markers = self._all_markers if offer else self._thought_markers if is_chat else None
        names = {tool.name for tool in offer.tools} if offer else set()
        tokenizer, stops = self._vocabulary.tokenizer, request.stop_strings()

        choices: list[Choice] = []
        for index in range(request.n or 1):
            if index and request.seed is not None:
                sampling = replace(sampling, seed=request.seed + index)
            matcher = matchers[index] if matchers else None
            sequence = Sequence(
                prompt.tokens,
                max_tokens=max_tokens,
                end_tokens=ends,
                sampler=Sampler(sampling, prompt.tokens, ends, matcher),
                scope=scope,
                twin_of=choices[0].sequence if choices else None,
            )
            choice = Choice(
                index,
                sequence,
                matcher,
                end_tokens=ends,
                stop_tokens=stop_tokens,
                detokenizer=Detokenizer(tokenizer, stops, after, markers, sampling.min_tokens),
                thoughts=ThoughtReader(self._tags, prompt.stage),
                calls=CallReader(self._form, names, several=offer.several) if offer else None,
            )
            choices.append(choice)
        return choices

    def _sampling(self, request: Request, offer: Offer | None) -> Sampling:
        for name in ("logit_bias", "stop_token_ids"):
            if (token := max(getattr(request, name) or [0])) >= self._vocab_size:
                message = f"'{name}' holds token {token}; the last is {self._vocab_size - 1}."
                raise RequestError(message, param=name)
        biases = request.logit_bias or {}
        if offer is None and getattr(request, "tools", None):  # listed, but not to be called
            biases = biases | dict.fromkeys(self._opener, -math.inf)
        chosen = {
            name: value
            for source in (self._vocabulary.defaults, request)
            for name in Defaults.__struct_fields__
            if (value := getattr(source, name)) is not None
        }
        return Sampling(
            **chosen,
            logit_bias=biases,
            min_tokens=request.min_tokens or 0,
            seed=request.seed,
            top_logprobs=request.alternatives(),
        )

    def _max_tokens(self, request: Request, prompt: Prompt) -> int:
        room = self._max_model_len - len(prompt.tokens)
        asked = request.max_completion_tokens or request.max_tokens
        most = min(room, asked or self._vocabulary.max_new_tokens or room)
        if (request.min_tokens or 0) > most:
            message = f"'min_tokens' is over the {most} tokens that this reply may have; lower it."
            raise RequestError(message, param="min_tokens")
        return most


async def _run(work: Callable[[], T], quick: bool) -> T:
    return work() if quick else await asyncio.to_thread(work)
