"""MLX's arrays and PyTorch's `mps` tensors get an error whose advice works."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gemmux

A = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_an_mlx_array_is_refused_with_the_way_to_convert_it(require, dtype: str) -> None:
    mx = require("mlx.core")
    a = mx.array(A).astype(getattr(mx, dtype))
    for operands in [(a, A.T), (A, a.T)]:
        with pytest.raises(TypeError, match=r"mlx\.core\.array.*numpy\.asarray\(x\)"):
            gemmux.matmul(*operands)
    plain = np.asarray(a.astype(mx.float32) if dtype == "bfloat16" else a)
    assert_array_equal(gemmux.matmul(plain, plain.T), A @ A.T)


@pytest.mark.skipif(sys.platform != "darwin", reason="only a Mac has mps tensors")
def test_an_mps_tensor_is_refused_with_the_way_to_move_it(require) -> None:
    torch = require("torch")
    try:
        a = torch.from_numpy(A).to("mps")
    except RuntimeError as cause:
        pytest.skip(f"PyTorch can't use this GPU: {cause}")
    for operand in [a, a.clone().requires_grad_()]:
        with pytest.raises(ValueError, match=r'\.cpu\(\).*device="metal"'):
            gemmux.matmul(operand, operand.T)
    assert_array_equal(gemmux.matmul(a.cpu(), a.cpu().T, device="metal"), A @ A.T)
