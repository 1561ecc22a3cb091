"""Estimates how a runtime would use a device's memory for a model, before it is downloaded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec

from bus.cache_bytes import CacheSize
from bus.catalog import ProgramOptions
from bus.model_facts import ModelFacts
from bus.presence import CPU, Device
from bus.runtimes import ACE, VLLM_CPU_CACHE_GIB

GIB = 1 << 30
CONVERSATION_TOKENS = 32_000
VLLM_FRACTION = 0.92  # its default share of a GPU

_SGLANG_FRACTION = 0.86  # about what it chooses, from 24 to 80 GB
_CPU_TOKENS = 65_536
_FEWEST_TOKENS = 2_048  # a cache that holds fewer does not count as fitting
_QUANTIZED_BYTES = {"int8": 1.06, "fp8": 1.06, "mxfp4": 0.53}  # for each weight, with its scale


@dataclass(frozen=True, kw_only=True)
class Estimate:
    weight_bytes: int  # as loaded, over all of a replica's devices
    kv_tokens: int
    max_model_len: int
    conversations: int  # of `conversation_tokens` each
    least_bytes: int  # on each device, with the smallest cache that would do
    needed_bytes: int  # on each device, with the cache that it will take
    room_bytes: int  # what each device gives it

    @property
    def fits(self) -> bool:
        return max(self.least_bytes, self.needed_bytes) <= self.room_bytes

    @property
    def conversation_tokens(self) -> int:
        return min(CONVERSATION_TOKENS, self.max_model_len or CONVERSATION_TOKENS)


@dataclass(frozen=True)
class Sizing:
    runtime: str
    facts: ModelFacts
    given: Mapping[str, Any]  # the deployment's options
    device: Device
    sharing: int = 1  # the replicas that share the device

    def with_options(self, **options: Any) -> Self:
        return replace(self, given={**self.given, **options})

    def estimate(self) -> Estimate:
        cache, options = self.cache, self.cache.options
        fewest = options.kv_tokens or options.max_model_len
        fewest = fewest or min(_FEWEST_TOKENS, cache.max_model_len or _FEWEST_TOKENS)
        least = self.bytes_for(fewest)
        tokens = (options.kv_tokens or self._default_tokens()) if self.facts.attention else 0
        window = min(filter(None, (cache.max_model_len, tokens)), default=0)
        needed = self.bytes_for(tokens)
        if self.runtime == ACE and not options.kv_tokens:  # it makes do with what is free
            needed = self.bytes_for(min(tokens, CONVERSATION_TOKENS))
        room = self._room()
        if self._takes_a_fraction():
            needed = int(self._fraction() * self.device.total_bytes)
            room = min(room, needed)
        elif 0 < tokens < fewest:  # the runtime's own choice of cache is the limit
            room = min(room, self.bytes_for(tokens))
        return Estimate(
            weight_bytes=self._weight_bytes(),
            kv_tokens=tokens,
            max_model_len=window,
            conversations=self._conversations(tokens, window),
            least_bytes=least,
            needed_bytes=needed,
            room_bytes=room,
        )

    @property
    def cache(self) -> CacheSize:
        options = msgspec.convert(self.given, ProgramOptions)
        return CacheSize(self.runtime, self.facts, options, self.device.name == CPU)

    @property
    def widens_weights(self) -> bool:
        """ACE's CPU kernels have no FP8 cache, so plain torch runs it, with unpacked weights."""
        is_ace_on_cpu = self.runtime == ACE and self.device.name == CPU
        return is_ace_on_cpu and self.given.get("kv_dtype") == "fp8"

    def bytes_for(self, tokens: int) -> int:
        """All that a replica takes of each device, with a cache of so many tokens."""
        weights = self._weight_bytes() + self.facts.companion_bytes
        pool = self.cache.pool_bytes(tokens) if tokens else 0
        return weights // (self.given.get("gpus") or 1) + self._working_bytes() + pool

    def tokens_in_free_memory(self) -> int:
        """The ACE engine's rule: most of what a GPU has left, and a modest part of a CPU's."""
        cache, left = self.cache, self._room() - self.bytes_for(0)
        fraction = self.given.get("kv_fraction")
        tokens = cache.tokens_within(left * (fraction or (0.5 if cache.on_cpu else 0.9)))
        tokens = min(tokens, _CPU_TOKENS) if cache.on_cpu and not fraction else tokens
        return max(tokens - tokens % 16, _FEWEST_TOKENS)

    def _default_tokens(self) -> int:
        cache, fixed = self.cache, self.bytes_for(0)
        left = self._room() - fixed
        if self.runtime == ACE:
            return self.tokens_in_free_memory()
        if self.runtime == "llamacpp":  # the model's window, cut to what fits
            return min(cache.tokens_within(left), cache.max_model_len or CONVERSATION_TOKENS)
        if self.runtime == "sglang":  # its fraction covers only the weights and the cache
            weights = fixed - self._working_bytes()
            return cache.tokens_within(min(left, self._fraction() * self._room() - weights))
        if self._takes_a_fraction():
            return cache.tokens_within(self._fraction() * self.device.total_bytes - fixed)
        return cache.tokens_within(VLLM_CPU_CACHE_GIB * GIB)

    def _conversations(self, tokens: int, window: int) -> int:
        """vLLM shares one pool among all layers, so a hybrid's count depends on the length."""
        length = min(CONVERSATION_TOKENS, window)
        if not tokens:
            return 0
        if self.runtime == "vllm":
            return int(self.cache.pool_bytes(tokens) // self.cache.vllm_request_bytes(length))
        return tokens // length

    def _weight_bytes(self) -> int:
        facts = self.facts
        if self.widens_weights:
            size = 2 if self.given.get("dtype") in ("bfloat16", "float16") else 4
            return facts.weight_bytes * size // (1 if facts.quantized else facts.stored_bytes)
        if facts.quantized:
            return facts.weight_bytes
        plain = 4 if self.given.get("dtype") == "float32" else 2
        quantization = self.given.get("quantization", "none")
        count = facts.weight_bytes // facts.stored_bytes
        vocabulary = min(count, facts.vocabulary_values)
        in_vocabulary = _QUANTIZED_BYTES["int8"] if quantization in ("int8", "mxfp4") else plain
        matrices = (count - vocabulary) * _QUANTIZED_BYTES.get(quantization, plain)
        return int(matrices + vocabulary * in_vocabulary)

    def _working_bytes(self) -> int:
        """Activations, graphs and the program itself."""
        if self.device.name == CPU:
            return GIB // 4 if self.runtime in (ACE, "llamacpp") else 3 * GIB // 2
        if self.runtime in (ACE, "llamacpp"):
            return 5 * GIB // 2 if self.runtime == ACE else GIB
        return max(3 * GIB // 2, self.device.total_bytes // 20)

    def _takes_a_fraction(self) -> bool:
        """Whether it claims a fixed part of the whole device, and fails if that is not free."""
        on_gpu = self.device.name != CPU
        return self.runtime == "vllm" and (on_gpu or "memory_fraction" in self.given)

    def _fraction(self) -> float:
        default = VLLM_FRACTION if self.runtime == "vllm" else _SGLANG_FRACTION
        return float(self.given.get("memory_fraction") or default)

    def _room(self) -> int:
        return self.device.usable_bytes // self.sharing
