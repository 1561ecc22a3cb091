"""How many bytes each runtime takes for a KV cache of so many tokens, on each of its devices."""

from bisect import bisect_right
from dataclasses import dataclass
from math import ceil

from bus.catalog import ProgramOptions
from bus.model_facts import AttentionLayers, ModelFacts
from bus.runtimes import ACE

LLAMA_CPP_SLOTS = 4  # its default of --parallel

_MAX_TOKENS = 1 << 30
_Q8_0_BYTES = 34 / 32  # llama.cpp's 8-bit cache has a scale for each 32 values


@dataclass(frozen=True)
class CacheSize:
    runtime: str
    facts: ModelFacts
    options: ProgramOptions
    on_cpu: bool

    @property
    def max_model_len(self) -> int:
        return self.options.max_model_len or self.facts.max_model_len

    @property
    def is_uniform(self) -> bool:
        """Whether every layer caches every token alike, so that a block is a run of tokens."""
        return len(self.facts.attention) <= 1 and not self.facts.state

    @property
    def token_bytes(self) -> float:
        """One token in every attention layer, which is how a host tier stores it."""
        return sum(each.count * self._layer_bytes(each) for each in self.facts.attention)

    def pool_bytes(self, tokens: int) -> int:
        pools = {ACE: self._ace, "vllm": self._vllm, "sglang": self._sglang}
        return ceil(pools.get(self.runtime, self._llamacpp)(tokens))

    def tokens_within(self, room: float) -> int:
        return bisect_right(range(1, _MAX_TOKENS), room, key=self.pool_bytes)

    def _ace(self, tokens: int) -> float:
        """As `workers.engine.startup.sizing.Footprint` sizes its three pools."""
        full, sliding, window = self._token_bytes_by_kind()
        least = 4 * (window + 144 + (256 if self.on_cpu else 4096))
        in_window = min(tokens, max(tokens // 2 if full else tokens, least))
        return tokens * full + in_window * sliding + max(32, tokens // 512) * self._state_bytes()

    def _vllm(self, tokens: int) -> float:
        """vLLM counts its capacity in requests of the longest length."""
        length = min(tokens, self.max_model_len or tokens)
        return self.vllm_request_bytes(length) * tokens / length

    def vllm_request_bytes(self, length: int) -> float:
        """vLLM pads each kind of layer to whole groups. A step's tokens stay in every window."""
        attention, state = self.facts.attention, self.facts.state
        counts = [each.count for each in (*attention, state) if each] or [1]
        group = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
        in_flight = 2048 if self.on_cpu else 2 * 8192

        def padded(count: int) -> int:
            return ceil(count / group) * group

        def held(layers: AttentionLayers) -> int:
            window = layers.sliding_window
            return min(length, window + in_flight) if window else length

        kv = sum(padded(each.count) * held(each) * self._layer_bytes(each) for each in attention)
        # With prefix caching, a request holds its running state and two checkpoints.
        return kv + (3 * padded(state.count) * self._vllm_state_page(state.count) if state else 0)

    def _vllm_state_page(self, layers: int) -> float:
        """One layer's state is padded to whole blocks of one attention layer."""
        token = max(map(self._layer_bytes, self.facts.attention), default=1)
        block = token * (128 if self.on_cpu else 16)
        return ceil(self._state_bytes() / layers / block) * block

    def _sglang(self, tokens: int) -> float:
        """By its defaults of `--swa-full-tokens-ratio` and `--mamba-full-memory-ratio`."""
        full, sliding, _ = self._token_bytes_by_kind()
        kv = tokens * (full + sliding * (0.8 if full else 1))
        return kv * (1.9 if self.facts.state else 1)

    def _llamacpp(self, tokens: int) -> float:
        full, sliding, window = self._token_bytes_by_kind()
        slots = self.options.max_running or LLAMA_CPP_SLOTS
        in_window = min(tokens, slots * window + 512)
        return tokens * full + in_window * sliding + slots * self._state_bytes()

    def _token_bytes_by_kind(self) -> tuple[float, float, int]:
        """One token in the full layers, and in the sliding ones; and the longest window."""
        sliding = [each for each in self.facts.attention if each.sliding_window]
        in_window = sum(each.count * self._layer_bytes(each) for each in sliding)
        window = max((each.sliding_window for each in sliding), default=0)
        return self.token_bytes - in_window, in_window, window

    def _layer_bytes(self, layers: AttentionLayers) -> float:
        """Tensor parallel shares out the KV heads, and copies them once each GPU has one."""
        heads = ceil(layers.kv_heads / self.options.tensor_parallel)
        return heads * layers.head_values * self._value_bytes() / self._stages()

    def _state_bytes(self) -> float:
        state = self.facts.state
        if not state:
            return 0
        size = 4 if self.options.dtype == "float32" else 2
        conv = 4 if self.runtime in (ACE, "llamacpp") else size
        recurrent = size if self.runtime == "vllm" and not state.is_float32 else 4
        layer = state.conv_values * conv + state.recurrent_values * recurrent
        return state.count * layer / (self.options.gpus or 1)

    def _value_bytes(self) -> float:
        if self.options.kv_dtype == "fp8":
            return _Q8_0_BYTES if self.runtime == "llamacpp" else 1
        if self.facts.has_fp8_kv and self.runtime in ("vllm", "sglang"):
            return 1
        return 4 if self.options.dtype == "float32" else 2

    def _stages(self) -> int:
        return self.options.pipeline_parallel or 1
