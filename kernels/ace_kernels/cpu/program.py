"""Record a model's operations once, as instructions that one native call replays for any batch."""

import ctypes
import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import cast

from torch import Tensor

from ace_kernels.cpu import abi
from ace_kernels.cpu.abi import Gate, Opcode
from ace_kernels.cpu.weights import Packed
from ace_kernels.interface import Attention, DeltaNet, Experts, Mamba, Norm, Recurrent
from ace_kernels.shapes import STATE, AttentionShape, Shapes, StateShape


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """An operation, standing for the rows that it will produce."""

    opcode: Opcode
    width: int
    inputs: tuple["Node", ...] = ()
    parameters: ctypes.Structure | None = None
    owners: object = None  # Keeps alive the memory that the parameters point into.


class Recorder:
    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        self._sampled_only = False
        self.nodes: dict[Node, bool] = {}  # In order, each with whether it has only sampled rows.

    def embed(self, table: Packed, scale: float = 1.0) -> Node:
        embedding = abi.Embedding(ctypes.pointer(table.matrix), scale)
        return self._record(Node(Opcode.EMBED, table.matrix.inputs, (), embedding, table))

    def angles(self, frequencies: Tensor) -> Node:
        rotary = abi.Rotary(frequencies.data_ptr())
        return self._record(Node(Opcode.ANGLES, 2 * len(frequencies), (), rotary, frequencies))

    def norm_linear(self, x: Node, norm: Norm, matrix: Packed) -> Node:
        return self._linear((x,), matrix, norm)

    def norm_swiglu(self, x: Node, norm: Norm, gate_up: Packed) -> Node:
        return self._linear((x,), gate_up, norm, Gate.SILU)

    def norm_geglu(self, x: Node, norm: Norm, gate_up: Packed) -> Node:
        return self._linear((x,), gate_up, norm, Gate.GELU)

    def add_linear(self, residual: Node, x: Node, matrix: Packed) -> Node:
        return self._linear((x, residual), matrix)

    def add_normed_linear(self, residual: Node, x: Node, matrix: Packed, norm: Norm) -> Node:
        inputs = (self._linear((x,), matrix), residual)
        return self._record(Node(Opcode.ADD_NORMED, residual.width, inputs, _norm(norm), norm))

    def add_experts(self, residual: Node, experts: Experts[Packed]) -> Node:
        matrices = (experts.router, experts.gate_up, experts.down)
        pointers = (ctypes.pointer(each.matrix) for each in matrices)
        layer = abi.ExpertsLayer(
            _norm(experts.norm), *pointers, experts.chosen, experts.renormalized
        )
        return self._record(Node(Opcode.ADD_EXPERTS, residual.width, (residual,), layer, experts))

    def sigmoid_gate(self, x: Node, gate: Node) -> Node:
        parameters = abi.SigmoidGate(gate.width)
        return self._record(Node(Opcode.SIGMOID_GATE, x.width, (x, gate), parameters))

    def rotate_and_store(self, qkv: Node, angles: Node | None, attention: Attention) -> Node:
        inputs = (qkv,) if angles is None else (qkv, angles)
        return self._attention(Opcode.ROTATE_AND_STORE, inputs, attention)

    def attend(self, queries: Node, attention: Attention) -> Node:
        return self._attention(Opcode.ATTEND, (queries,), attention)

    def scan(self, projected: Node, mamba: Mamba) -> Node:
        return self._recurrent(Opcode.SCAN, (projected,), mamba, mamba.skip.data_ptr())

    def delta_rule(self, projected: Node, scalars: Node, layer: DeltaNet) -> Node:
        return self._recurrent(Opcode.DELTA_RULE, (projected, scalars), layer)

    def keep_sampled(self, *activations: Node) -> list[Node]:
        self._sampled_only = True
        return [self._record(Node(Opcode.KEEP_SAMPLED, x.width, (x,))) for x in activations]

    def _linear(
        self,
        inputs: tuple[Node, ...],
        packed: Packed,
        norm: Norm | None = None,
        gate: Gate = Gate.SILU,
    ) -> Node:
        projection = abi.Projection(ctypes.pointer(packed.matrix), _norm(norm), gate)
        width = packed.matrix.outputs
        return self._record(Node(Opcode.LINEAR, width, inputs, projection, (packed, norm)))

    def _attention(self, opcode: Opcode, inputs: tuple[Node, ...], attention: Attention) -> Node:
        shape = cast(AttentionShape, self._shapes[attention.component])
        pool = abi.KV_POOLS.index(attention.component)
        norms = map(_norm, attention.head_norms or ())
        layer = abi.AttentionLayer(pool, attention.layer, attention.scale, *norms)
        return self._record(Node(opcode, shape.heads * shape.head_dim, inputs, layer, attention))

    def _recurrent(
        self, opcode: Opcode, inputs: tuple[Node, ...], layer: Recurrent, skip: int | None = None
    ) -> Node:
        vectors = map(Tensor.data_ptr, (layer.taps, layer.conv_bias, layer.dt_bias, layer.decay))
        parameters = abi.RecurrentLayer(layer.layer, *vectors, skip, _norm(layer.norm))
        width = cast(StateShape, self._shapes[STATE]).inner
        return self._record(Node(opcode, width, inputs, parameters, layer))

    def _record(self, node: Node) -> Node:
        self.nodes[node] = self._sampled_only
        return node


def _norm(norm: Norm | None) -> abi.Norm:
    return abi.Norm() if norm is None else abi.Norm(norm.weight.data_ptr(), norm.epsilon)


class Program:
    """The recorded nodes, with a buffer for each. The last one is the step's result."""

    def __init__(self, nodes: dict[Node, bool]) -> None:
        self._nodes = nodes  # They own the tensors that the instructions point into.
        result = next(reversed(nodes))
        self.width, self.sampled_only = result.width, nodes[result]
        buffers = _assign_buffers(list(nodes)) | {result: abi.NONE}
        self.instructions = (abi.Instruction * len(nodes))(
            *(_instruction(node, sampled_only, buffers) for node, sampled_only in nodes.items())
        )


def _assign_buffers(nodes: list[Node]) -> dict[Node, int]:
    """Reuse a buffer once its last reader has run, so that a few serve every layer."""
    last_reader = {source: node for node in nodes for source in node.inputs}
    free: defaultdict[int, list[int]] = defaultdict(list)
    fresh = itertools.count()
    buffers: dict[Node, int] = {}
    for node in nodes:
        buffers[node] = free[node.width].pop() if free[node.width] else next(fresh)
        for source in dict.fromkeys(node.inputs):
            if last_reader[source] is node:
                free[source.width].append(buffers[source])
    return buffers


def _instruction(node: Node, sampled_only: bool, buffers: dict[Node, int]) -> abi.Instruction:
    inputs = [buffers[source] for source in node.inputs] + [abi.NONE, abi.NONE]
    return abi.Instruction(
        opcode=node.opcode,
        sampled_only=sampled_only,
        input=inputs[0],
        second_input=inputs[1],
        output=buffers[node],
        width=node.width,
        parameters=None if node.parameters is None else ctypes.addressof(node.parameters),
    )
