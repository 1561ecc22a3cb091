"""Record a model's operations once, as instructions that one native call replays for any batch."""

import ctypes
import itertools
from collections import defaultdict
from dataclasses import dataclass

from torch import Tensor

from kernels.cpu import abi
from kernels.cpu.abi import Opcode
from kernels.interface import AttentionShape, Norm


@dataclass(frozen=True, slots=True)
class Packed:
    matrix: abi.Matrix
    memory: Tensor  # What the matrix points into.


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """An operation, standing for the rows that it will produce."""

    opcode: Opcode
    width: int
    inputs: tuple["Node", ...] = ()
    packed: Packed | None = None
    vector: Tensor | None = None
    epsilon: float = 0.0
    layer: int = 0


class Recorder:
    def __init__(self, shape: AttentionShape) -> None:
        self._shape = shape
        self._sampled_only = False
        self.nodes: dict[Node, bool] = {}  # In order, each with whether it has only sampled rows.

    def embed(self, table: Packed) -> Node:
        return self._record(Node(Opcode.EMBED, table.matrix.inputs, packed=table))

    def angles(self, frequencies: Tensor) -> Node:
        return self._record(Node(Opcode.ANGLES, 2 * len(frequencies), vector=frequencies))

    def norm_linear(self, x: Node, norm: Norm, matrix: Packed) -> Node:
        width = matrix.matrix.outputs
        return self._record(Node(Opcode.LINEAR, width, (x,), matrix, norm.weight, norm.epsilon))

    def norm_swiglu(self, x: Node, norm: Norm, gate_up: Packed) -> Node:
        return self.norm_linear(x, norm, gate_up)  # The packed matrix knows that it is gated.

    def add_linear(self, residual: Node, x: Node, matrix: Packed) -> Node:
        return self._record(Node(Opcode.LINEAR, residual.width, (x, residual), matrix))

    def rotate_and_store(self, qkv: Node, angles: Node, layer: int) -> Node:
        width = self._shape.heads * self._shape.head_dim
        return self._record(Node(Opcode.ROTATE_AND_STORE, width, (qkv, angles), layer=layer))

    def attend(self, queries: Node, layer: int) -> Node:
        return self._record(Node(Opcode.ATTEND, queries.width, (queries,), layer=layer))

    def keep_sampled(self, *activations: Node) -> list[Node]:
        self._sampled_only = True
        return [self._record(Node(Opcode.KEEP_SAMPLED, x.width, (x,))) for x in activations]

    def _record(self, node: Node) -> Node:
        self.nodes[node] = self._sampled_only
        return node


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
        layer=node.layer,
        epsilon=node.epsilon,
        vector=None if node.vector is None else node.vector.data_ptr(),
        matrix=None if node.packed is None else ctypes.pointer(node.packed.matrix),
    )
