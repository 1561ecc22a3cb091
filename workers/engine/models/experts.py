"""Read a mixture of experts from config.json, and from either layout of a checkpoint."""

from dataclasses import dataclass

from ace_kernels.interface import Experts, Matrix, Norm
from workers.engine.models.config import ExpertsConfig, ModelConfig
from workers.engine.models.settings import Settings, invalid
from workers.engine.models.weights import Weights

MAX_EXPERTS, MAX_CHOSEN = 1024, 32


@dataclass(frozen=True, slots=True)
class ExpertNames:
    """What a family calls the tensors of its experts, within a layer."""

    block: str = "mlp"
    router: str = "gate"
    # A checkpoint has a tensor of all gate and up matrices and one of all down matrices,
    stacked: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    # or else these three under `experts.<number>`.
    separate: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


def describe_experts(settings: Settings, size_key: str, shared_size: int = 0) -> ExpertsConfig:
    """transformers takes the count under either of two names."""
    count = settings.count("num_local_experts", settings.count("num_experts", 8))
    chosen = settings.count("num_experts_per_tok")
    if count > MAX_EXPERTS or chosen > min(count, MAX_CHOSEN):
        raise invalid(
            f"a token can go to at most {MAX_CHOSEN} of at most {MAX_EXPERTS} experts, "
            f"not to {chosen} of {count}"
        )
    return ExpertsConfig(count, chosen, settings.count(size_key), shared_size)


def read_experts(
    weights: Weights[Matrix], config: ModelConfig, layer: str, names: ExpertNames, norm: Norm
) -> Experts[Matrix]:
    assert config.experts is not None
    experts, block, scale = config.experts, f"{layer}.{names.block}", config.residual_scale
    count, hidden, inner = experts.count, config.hidden_size, experts.size
    ups, downs = (f"{block}.{name}" for name in names.stacked)
    if ups in weights.tensors:
        gate_up = weights.stacked(ups, (count, 2 * inner, hidden), gated=True)
        down = weights.stacked(downs, (count, hidden, inner), scale=scale)
    else:
        each = [[f"{block}.experts.{n}.{name}" for name in names.separate] for n in range(count)]
        gate_up = weights.stack(
            weights.matrix(hidden, {gate: inner, up: inner}, gated=True) for gate, up, _ in each
        )
        down = weights.stack(
            weights.matrix(inner, {name: hidden}, scale=scale) for *_, name in each
        )
    router = weights.unquantized(hidden, {f"{block}.{names.router}": count})
    return Experts(norm, router, gate_up, down, experts.chosen, experts.renormalized)
