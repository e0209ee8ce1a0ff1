from functools import partial

import pytest
import torch
import torch.nn.functional as F

from hf_gptq_qat.kernels.cpu_attention import FastAttention


@pytest.mark.parametrize("size", [1, 30], ids=["usual", "large scores"])
@pytest.mark.parametrize("shared", [2, 6])
@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (1, 9, {}),
        (1, 9, {"scale": 0.1}),
        (1, 9, {"attn_mask": torch.arange(9)[None] < 4}),
        (3, 9, {}),
        (3, 9, {"is_causal": True}),
        (150, 150, {"is_causal": True}),
    ],
)
def test_results_and_gradients_match_torch(queries, keys, options, shared, size):
    torch.manual_seed(0)
    shapes = (2, 6, queries, 16), (2, shared, keys, 16), (2, shared, keys, 16)
    narrow = [(torch.randn(shape) * factor).bfloat16() for shape, factor in zip(shapes, (size, size, 1), strict=True)]

    def attend(parts):
        parts = [part.clone().requires_grad_() for part in parts]
        result = F.scaled_dot_product_attention(*parts, enable_gqa=True, **options)
        return result.float(), torch.autograd.grad(result.square().sum(), parts[2])[0].float()

    with FastAttention():
        found = attend(narrow)
    torch.testing.assert_close(found, attend([part.float() for part in narrow]), atol=0.06, rtol=0.03)


@pytest.mark.parametrize("size", [1, 30], ids=["usual", "large scores"])
@pytest.mark.parametrize(("shared", "length", "width", "outputs"), [(2, 2, 32, 32), (6, 64, 64, 64), (3, 149, 48, 96)])
def test_exact_attention_is_as_precise_as_torch(shared, length, width, outputs, size):
    torch.manual_seed(0)
    query, key = ((torch.randn(2, heads, length, width) * size).bfloat16() for heads in (6, shared))
    value = torch.randn(2, length, shared, outputs).bfloat16().transpose(1, 2)
    attend = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    with FastAttention(exact=True):
        found = attend(query, key, value)
        assert attend(query.index_fill(2, torch.tensor(1), torch.nan), key, value)[:, :, 1].isnan().all()
    expected = attend(query.float(), key.float(), value.float())
    assert (found - expected).norm() < 0.003 * expected.norm()
