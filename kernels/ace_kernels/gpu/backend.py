"""The Triton back end. Its pools are laid out as the reference's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from ace_kernels.gpu.graphs import Result
from ace_kernels.gpu.matrices import DenseMatrix, Matrix, QuantizedMatrix
from ace_kernels.gpu.metadata import Metadata
from ace_kernels.gpu.model import TritonModel
from ace_kernels.gpu.operations import TritonOperations
from ace_kernels.gpu.stream import Stream
from ace_kernels.gpu.tuning import Tuning
from ace_kernels.interface import COMPRESSED_OPERATIONS, CompiledModel, Operations
from ace_kernels.pools import Pools
from ace_kernels.quantization import KVDType, Quantization, Weight, quantize, stack
from ace_kernels.reference import TorchPools

Forward = Callable[[Operations[Tensor, Matrix]], Tensor]


class TritonBackend(TorchPools):
    lacks: ClassVar[frozenset[str]] = COMPRESSED_OPERATIONS

    def __init__(
        self,
        dtype: torch.dtype,
        device: str,
        kv_dtype: KVDType = "auto",
        tuning: Tuning | None = None,
        *,
        graphs: bool = False,
    ) -> None:
        self.name = "Triton with CUDA graphs" if graphs else "Triton"
        super().__init__(dtype, device, kv_dtype)
        self.tuning = tuning or Tuning()
        self.stream = Stream(device)
        self._graphs = graphs

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        quantization: Quantization = "none",
    ) -> Matrix:
        bias = None if bias is None else self._copy(bias)
        if isinstance(weight, Tensor) and quantization == "none":
            return DenseMatrix(self._copy(weight), bias)
        quantized = quantize(weight.to(self.device), quantization)
        return QuantizedMatrix.of(quantized, bias, self.dtype, self.tuning)

    def stack(self, matrices: Sequence[Matrix]) -> Matrix:
        return self.pack(stack([matrix.weight for matrix in matrices]))

    def compile(self, forward: Forward) -> CompiledModel:
        return TritonModel(partial(_launch, forward, self.tuning), self.stream, graphs=self._graphs)


def _launch(forward: Forward, tuning: Tuning, pools: Pools, metadata: Metadata) -> Result:
    ops = TritonOperations(metadata, pools, tuning)
    output = forward(ops)
    return output, "sampled" if ops.sampled_only else "tokens"
