"""Read DeepSeek V4's tensors, and put its blocks in order."""

from collections.abc import Callable
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from ace_kernels.interface import CompressedAttention, Compressor, Matrix, Operations
from ace_kernels.reference import rms_norm
from workers.engine.models.config import ModelConfig
from workers.engine.models.errors import ModelError
from workers.engine.models.families.deepseek import blocks
from workers.engine.models.families.deepseek.config import (
    SLIDING,
    SPARSE,
    DeepSeekConfig,
    describe_deepseek,
)
from workers.engine.models.families.llama import Llama
from workers.engine.models.settings import Settings


class DeepSeekV4(Llama[Matrix]):
    config: DeepSeekConfig

    model_type = "deepseek_v4"
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 1 << 20,
        "qk_rope_head_dim": 64,
        "scoring_func": "sqrtsoftplus",
        "sliding_window": 128,
    }

    @classmethod
    def describe(cls, architecture: str, settings: Settings) -> ModelConfig:
        return describe_deepseek(architecture, settings, len(cls._layers(settings)))

    def forward_pass(self) -> Callable[[Operations[Any, Matrix]], Any]:
        config, size = self.config, (self.config.vocab_size, self.config.hidden_size)
        table = self.weights.table("model.embed_tokens", *size)
        head = table if config.tied_embeddings else self.weights.table("head", *size)
        final_norm, last = self.norm("model.norm"), self._connection("model.hc_head.hc", parts=1)
        steps = []
        for n in range(len(config.layers)):
            name = f"model.layers.{n}"
            pair = {"attn": self._attention(f"{name}.attn", n), "ffn": self._ffn(f"{name}.ffn", n)}
            steps += [
                (self._connection(f"{name}.hc_{key}", 3), self.norm(f"{name}.{key}_norm"), block)
                for key, block in pair.items()
            ]

        def forward(operations: Operations[Any, Matrix]) -> Tensor:
            ops = cast(blocks.Ops, operations)  # `rare_operations` has asked for these.
            streams = ops.embed(table)[:, None].repeat(1, config.settings.count("hc_mult"), 1)
            for connection, norm, block in steps:
                output = block(ops, rms_norm(connection.read(streams), norm))
                streams = connection.write(streams, output)
            [hidden] = ops.keep_sampled(last.read(streams))
            return ops.norm_linear(hidden, final_norm, head)

        return forward

    def _tensor(self, name: str, *shape: int) -> Tensor:
        return self.weights.place(self.weights.tensors.read(name, *shape))

    def _connection(self, name: str, parts: int) -> blocks.HyperConnection:
        settings = self.config.settings
        streams = settings.count("hc_mult")
        outputs = streams if parts == 1 else streams * (2 + streams)
        return blocks.HyperConnection(
            self._tensor(f"{name}_fn", outputs, streams * self.config.hidden_size),
            self._tensor(f"{name}_base", outputs),
            self._tensor(f"{name}_scale", parts),
            self.config.norm_epsilon,
            settings.number("hc_eps", 1e-6),
            settings.count("hc_sinkhorn_iters", 20),
        )

    def _attention(self, name: str, n: int) -> Callable[[blocks.Ops, Tensor], Tensor]:
        config, kind, count = self.config, self.config.layers[n], self.config.settings.count
        hidden, heads, dim = config.hidden_size, count("num_attention_heads"), count("head_dim")
        rank, groups, output_rank = count("q_lora_rank"), count("o_groups"), count("o_lora_rank")
        compressors, index = [], None
        if kind != SLIDING:
            compressors += [self._compressor(f"{name}.compressor", f"compressor {n}", kind, dim)]
        if kind == SPARSE:
            indexer, index_heads = f"{name}.indexer", count("index_n_heads")
            size = count("index_head_dim")
            compressors += [self._compressor(f"{indexer}.compressor", f"indexer {n}", kind, size)]
            queries = self._tensor(f"{indexer}.wq_b.weight", index_heads * size, rank)
            weights = self._tensor(f"{indexer}.weights_proj.weight", index_heads, hidden)
            index = queries.view(index_heads, size, rank), weights
        layer = CompressedAttention(
            f"keys {n}",
            count("sliding_window"),
            self._tensor(f"{name}.attn_sink", heads),
            self.weights.place(torch.tensor(config.ropes[kind].frequencies)),
            compressor=compressors[0][0] if compressors else None,
            indexer=compressors[1][0] if index else None,
            selected=count("index_topk"),
        )
        down = self._tensor(f"{name}.wo_a.weight", groups * output_rank, heads * dim // groups)
        return blocks.AttentionBlock(
            layer=layer,
            query_down=self._tensor(f"{name}.wq_a.weight", rank, hidden),
            query_norm=self.norm(f"{name}.q_norm", rank),
            query_up=self._tensor(f"{name}.wq_b.weight", heads * dim, rank).view(heads, dim, rank),
            key=self._tensor(f"{name}.wkv.weight", dim, hidden),
            key_norm=self.norm(f"{name}.norm", dim),
            compressors=compressors,
            index=index,
            output_down=down.view(groups, output_rank, -1),
            output_up=self._tensor(f"{name}.wo_b.weight", hidden, groups * output_rank),
        )

    def _compressor(self, name: str, part: str, kind: str, size: int) -> tuple[Compressor, Tensor]:
        ratio, overlaps = self.config.rates[kind], kind == SPARSE
        shape = (2 * size if overlaps else size, self.config.hidden_size)
        projections = [self._tensor(f"{name}.{each}.weight", *shape) for each in ("wkv", "wgate")]
        bias, norm = self._tensor(f"{name}.ape", ratio, shape[0]), self.norm(f"{name}.norm", size)
        return Compressor(part, ratio, overlaps, bias, norm), torch.cat(projections)

    def _ffn(self, name: str, n: int) -> Callable[[blocks.Ops, Tensor], Tensor]:
        config, settings = self.config, self.config.settings
        count, chosen = settings.count("n_routed_experts"), settings.count("num_experts_per_tok")
        if n in config.hashed_layers:
            ids = self.weights.tensors.integers(f"{name}.gate.tid2eid", config.vocab_size, chosen)
            if not 0 <= ids.min() <= ids.max() < count:
                raise ModelError(f"The tensor {name}.gate.tid2eid names experts that do not exist.")
            choice = self.weights.place(ids).long()
        else:
            choice = self._tensor(f"{name}.gate.bias", count)
        return blocks.ExpertsBlock(
            self._tensor(f"{name}.gate.weight", count, config.hidden_size),
            choice,
            chosen,
            settings.number("routed_scaling_factor", 1.5),
            [self._expert(f"{name}.experts.{expert}") for expert in range(count)],
            self._expert(f"{name}.shared_experts"),
        )

    def _expert(self, name: str) -> blocks.Expert:
        hidden, inner = self.config.hidden_size, self.config.intermediate_size
        return blocks.Expert(
            gate=self._tensor(f"{name}.w1.weight", inner, hidden),
            up=self._tensor(f"{name}.w3.weight", inner, hidden),
            down=self._tensor(f"{name}.w2.weight", hidden, inner),
            limit=self.config.settings.number("swiglu_limit", 10),
        )
