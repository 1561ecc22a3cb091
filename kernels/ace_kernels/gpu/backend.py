"""The Triton back end. Its pools are laid out as the reference's."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial

import torch
from torch import Tensor

from ace_kernels.batch import Batch, Indices
from ace_kernels.gpu.graphs import Graphs, Result
from ace_kernels.gpu.matrices import DenseMatrix, Matrix, QuantizedMatrix
from ace_kernels.gpu.metadata import build_metadata, upload
from ace_kernels.gpu.operations import TritonOperations
from ace_kernels.gpu.tuning import Tuning
from ace_kernels.interface import CompiledModel, Operations
from ace_kernels.pools import Pools
from ace_kernels.quantization import KVDType, Quantization, Weight, quantize
from ace_kernels.reference import TorchPools

Forward = Callable[[Operations[Tensor, Matrix]], Tensor]


class TritonBackend(TorchPools):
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

    def compile(self, forward: Forward) -> CompiledModel:
        return _TritonModel(forward, self.device, self.tuning, graphs=self._graphs)


class _TritonModel:
    def __init__(self, forward: Forward, device: str, tuning: Tuning, *, graphs: bool) -> None:
        self._launch = partial(_launch, forward, tuning)
        self._device = device
        self._wants_graphs = graphs
        self._graphs: Graphs | None = None
        self._recorded_pools: Pools = {}

    def __call__(self, batch: Batch, pools: Pools) -> Tensor:
        arrays = build_metadata(batch, pools)
        # Triton launches on the current device, whichever one holds the tensors.
        with torch.cuda.device(self._device if self._device != "cpu" else -1):
            replayed = self._replay(arrays, pools)
            output, counted = replayed or self._launch(pools, upload(arrays, self._device))
            return output[: len(arrays[counted])].to(torch.float32, copy=True)

    def _replay(self, arrays: Mapping[Hashable, Indices], pools: Pools) -> Result | None:
        if self._wants_graphs and pools != self._recorded_pools:  # Graphs hold pool addresses.
            self._graphs = Graphs(partial(self._launch, pools), arrays, self._device)
            self._recorded_pools = dict(pools)
        return self._graphs.replay(arrays) if self._graphs else None


def _launch(
    forward: Forward, tuning: Tuning, pools: Pools, metadata: Mapping[Hashable, Tensor]
) -> Result:
    ops = TritonOperations(metadata, pools, tuning)
    output = forward(ops)
    return output, "sampled" if ops.sampled_only else "tokens"
