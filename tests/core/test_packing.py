import pytest
import torch

from hf_gptq_qat.core.packing import pack, unpack


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (5, 8), (9, 1), (2, 201)])
def test_packing_is_that_of_compressed_tensors_and_reverses(bits, shape):
    theirs = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    torch.manual_seed(0)
    codes = torch.randint(2**bits, shape[::-1], dtype=torch.uint8).T
    words = pack(codes, bits)
    assert torch.equal(words, theirs.pack_to_int32((codes.int() - 2 ** (bits - 1)).to(torch.int8), bits))
    assert torch.equal(unpack(words, bits, shape[1]), codes)
