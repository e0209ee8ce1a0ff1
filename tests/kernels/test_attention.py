import pytest
import torch
import torch.nn.functional as F

from hf_gptq_qat.kernels.cpu_attention import FastDecodeAttention


@pytest.mark.parametrize("key_heads", [2, 6])
@pytest.mark.parametrize("options", [{}, {"scale": 0.05}, {"attn_mask": torch.arange(9)[None] > 4}])
def test_it_matches_torch(key_heads, options):
    torch.manual_seed(0)
    query, key, value = (torch.randn(3, *size).bfloat16() for size in [(6, 1, 16), *[(key_heads, 9, 16)] * 2])
    with FastDecodeAttention():
        ours = F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)
    theirs = F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)
    torch.testing.assert_close(ours, theirs, atol=0.03, rtol=0)
