import pytest
import torch
import torch.nn.functional as F

from conftest import tiny_model, token_rows
from hf_gptq_qat.kernels import cpu_dense


@pytest.fixture(autouse=True)
def cpu_without_16_bit_products(monkeypatch):
    monkeypatch.setattr(cpu_dense, "product_dtype", lambda dtype: torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(40, 30), (40, 700), (700, 40)])
def test_a_product_is_rounded_once_whatever_its_tiles(dtype, shape, monkeypatch):
    monkeypatch.setattr(cpu_dense, "TILE_ELEMENTS", 4096)
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randint(-9, 9, size, generator=generator).to(dtype) for size in ((5, shape[1]), shape))
    with cpu_dense.fast_products(x.device, dtype):
        assert torch.equal(F.linear(x, weight), F.linear(x.double(), weight.double()).to(dtype))


def test_a_model_keeps_its_logits_and_gradients():
    def run(model):
        output = model(token_rows(2), labels=token_rows(2))
        output.loss.backward()
        return output.logits, model.model.layers[0].self_attn.k_proj.weight.grad

    with cpu_dense.fast_products(torch.device("cpu"), torch.bfloat16):
        results = run(tiny_model(dtype=torch.bfloat16))
    for ours, exact in zip(results, run(tiny_model(dtype=torch.bfloat16).float()), strict=True):
        assert ours.dtype == torch.bfloat16
        assert (ours - exact).norm() < 0.03 * exact.norm()
