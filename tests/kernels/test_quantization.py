"""The quantized formats round as they are defined to."""

import pytest
import torch

from ace_kernels.quantization import E2M1_MAGNITUDES, GROUP, dequantize, quantize, quantized_bytes

FORMATS = ["int8", "mxfp4"]


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def test_mxfp4_takes_the_nearest_value_and_at_a_tie_the_even_one():
    ticks = torch.arange(8 * 64) / 64  # Every tie is among them.
    below, above = (torch.nextafter(ticks, torch.tensor(limit)) for limit in (0.0, 9.0))
    x = torch.cat([ticks, below, above])
    grid = torch.tensor(E2M1_MAGNITUDES).double()
    even_first = grid[[0, 2, 4, 6, 1, 3, 5, 7]]
    nearest = even_first[(x[:, None] - even_first).abs().argmin(dim=1)].float()

    weight = torch.stack([x, -x, torch.full_like(x, 4)], dim=1)  # The 4 makes each scale 1.
    rounded = dequantize(quantize(weight, "mxfp4"))
    assert torch.equal(rounded[:, 0], nearest)
    assert torch.equal(rounded[:, 1], -nearest)


def test_mxfp4_bytes():
    quantized = quantize(torch.tensor([[0.99, -0.0625, 0.25]]), "mxfp4")
    assert quantized.scales.tolist() == [[127 - 1 - 2]]
    assert quantized.values.tolist() == [[0x97, 0x04] + [0] * 14]


@pytest.mark.parametrize("size", [1e-6, 0.02, 300])
def test_int8_is_within_half_a_step(size):
    weight = random(9, 3 * GROUP) * size
    quantized = quantize(weight, "int8")
    steps = quantized.float_scales().repeat_interleave(GROUP, dim=1)
    assert ((dequantize(quantized) - weight).abs() <= steps * 0.5001).all()
    assert steps.max() <= weight.abs().max() / 126 + 2**-24


@pytest.mark.parametrize("quantization", FORMATS)
def test_any_shape_has_the_estimated_size(quantization):
    quantized = quantize(random(4000, 77).bfloat16(), quantization)
    assert dequantize(quantized).shape == (4000, 77)
    size = quantized.values.nbytes + quantized.scales.nbytes
    assert size == quantized_bytes(4000, 77, quantization)


@pytest.mark.parametrize("quantization", FORMATS)
def test_zeros_stay_and_a_broken_weight_shows(quantization):
    weight = torch.tensor([[0.0, 0.0], [1, torch.nan], [1, torch.inf]])
    rounded = dequantize(quantize(weight, quantization))
    assert rounded[0].tolist() == [0, 0]
    assert rounded[1:].isnan().all()
